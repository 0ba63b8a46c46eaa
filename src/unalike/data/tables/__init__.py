"""Tables: from files as people save them, through typed columns, to a model's inputs.

Sites decide everything together by two exchanges, neither of which carries a row: `plan` settles
what each column is, and `encoding` how it becomes numbers.
"""
