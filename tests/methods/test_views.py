"""The blocks for learning without labels."""

import pytest
import torch
from pytest import approx
from torch.nn import functional as F

from unalike.core.rows import Schema
from unalike.methods.blocks.self_supervised import contrastive, siamese
from unalike.methods.blocks.views import hiding, view


def schema(x, inputs="array"):
    return Schema(shape=tuple(x.shape[1:]), task="classification", outputs=2, inputs=inputs)


def uniform(*shape):
    return torch.rand(shape, generator=torch.Generator().manual_seed(sum(shape)))


def stream():
    generator = torch.Generator().manual_seed(0)
    return lambda *shape: torch.rand(shape, generator=generator)


@pytest.mark.parametrize("shape", [(3, 6, 10), (6, 10)])
def test_middling_draws_leave_a_picture_as_it_is(shape):
    x = uniform(4, *shape)
    seen = view(x, schema(x, "image"), lambda *shape: torch.full(shape, 0.5))
    assert torch.allclose(seen, x, atol=1e-5)


def test_the_widest_shift_is_an_eighth_of_the_side():
    x = uniform(1, 1, 8, 16)
    seen = view(x, schema(x), lambda *shape: torch.tensor([[0.5, 0.5, 1, 0, 0.5]]))
    assert torch.allclose(seen[..., 1:, :-2], x[..., :-1, 2:], atol=1e-5)


def test_a_view_of_a_table_takes_some_values_from_other_rows_of_the_same_column():
    x = torch.arange(200 * 20).view(200, 20)
    seen = view(x, schema(x, "table"), stream())
    assert torch.equal(seen % 20, x % 20)
    assert (seen != x).double().mean() == approx(0.3, abs=0.03)


@pytest.mark.parametrize(("share", "count"), [(0.6, 6), (0.001, 1), (1, 9)])
def test_each_row_hides_its_own_share_of_columns(share, count):
    x = torch.zeros(50, 10)
    hidden = hiding(x, share, schema(x), stream())
    assert hidden.sum(1).tolist() == [count] * 50
    assert hidden.any(0).all() and not hidden.all(0).any()


def test_pictures_hide_whole_patches_in_all_channels():
    x = torch.zeros(5, 3, 28, 8)
    shares = F.avg_pool2d(hiding(x, 0.5, schema(x), stream()).double().mean(1), (4, 2))
    assert shares.unique().tolist() == [0, 1]
    assert shares.sum((1, 2)).tolist() == [14] * 5


@pytest.mark.parametrize("extra", [0, 4])
def test_contrastive_is_the_cross_entropy_of_finding_the_sibling(extra):
    views, others = uniform(6, 5) - 0.5, F.normalize(uniform(extra, 5) - 0.5)
    wanted = torch.zeros(3)
    for k in range(6):
        wrong = [views[j] for j in range(6) if j % 3 != k % 3]
        scores = F.cosine_similarity(views[k], torch.stack([views[k - 3], *wrong, *others]))
        wanted[k % 3] -= (scores / 0.4).log_softmax(0)[0] / 2
    assert torch.allclose(contrastive(views, 0.4, others if extra else None), wanted, atol=1e-5)


def test_siamese_compares_across_views_and_leaves_the_projections_alone():
    predictions = torch.tensor([[2.0, 0], [3, 4]], requires_grad=True)
    projections = torch.tensor([[0, 1.0], [1, 0]], requires_grad=True)
    (loss := siamese(predictions, projections)).backward()
    assert loss.tolist() == approx([-(1 + 0.8) / 2])
    assert projections.grad is None and predictions.grad.any()
