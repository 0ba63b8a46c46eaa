from unalike.cli.app import main

main()
