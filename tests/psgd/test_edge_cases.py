import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from variants import (
    CLASSES,
    NEWTON_CLASSES,
    PSGD_CLASSES,
    VARIANTS,
    WHITENING_CLASSES,
    bowl,
    clipping,
    feed,
    flat,
    parameters,
    state_tensors,
    step,
)

import psgd

pytestmark = pytest.mark.filterwarnings("ignore:.*risky")


def noise(params, scale=1.0):
    return [
        (scale * torch.randn_like(p, dtype=torch.promote_types(p.dtype, torch.float32))).to(p.dtype) for p in params
    ]


def moved_by(optimizer, params, gradients, curvature=1.0):
    before = flat(params)
    feed(optimizer, params, gradients, curvature)
    return (flat(params) - before).abs()


def finite(optimizer, params):
    return all(x.isfinite().all() for x in [*params, *state_tensors(optimizer)])


@pytest.mark.parametrize("cls", CLASSES)
@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_a_non_finite_gradient_is_skipped(cls, bad):
    params = parameters()
    optimizer = cls(params, **({"momentum": 0.9} if cls in PSGD_CLASSES else {}))
    feed(optimizer, params, noise(params))
    before, gradients = flat([*params, *state_tensors(optimizer)]), noise(params)
    gradients[2][1] = bad
    with pytest.warns(RuntimeWarning, match="skipped a step"):
        feed(optimizer, params, gradients)
    assert torch.equal(flat([*params, *state_tensors(optimizer)]), before)
    assert optimizer.skipped_steps == 1
    assert moved_by(optimizer, params, noise(params)).max() > 0


@pytest.mark.parametrize("make", VARIANTS)
@pytest.mark.parametrize("damping", [1e-9, 0.0])
def test_a_gradient_after_a_long_run_of_zeros_is_bounded(make, damping):
    params = parameters([(4, 3), (5,)])
    optimizer = make(params, lr=0.01, lr_preconditioner=0.5, damping=damping, **clipping(make))
    for _ in range(300):
        feed(optimizer, params, noise(params, 0.0), curvature=0.0)
    assert 0 < moved_by(optimizer, params, noise(params)).max() <= 0.01 * math.sqrt(17)
    assert finite(optimizer, params)


@pytest.mark.parametrize("cls", WHITENING_CLASSES)
def test_an_embedding_row_first_seen_late_is_clipped_by_element(cls):
    params = parameters([(200, 4)])
    optimizer = cls(
        params, lr=0.01, lr_preconditioner=0.5, grad_clip_max_amps=(2.0, 10.0), update_preconditioner_first=False
    )
    for _ in range(300):
        feed(optimizer, params, [noise(params)[0] * (torch.arange(200) > 0)[:, None]])
    assert moved_by(optimizer, params, noise(params)).max() == pytest.approx(0.1, rel=1e-3)


def test_qep_past_convergence_stays_put():
    params = parameters([(4, 4)])
    optimizer = psgd.KronWhiten(params, lr=0.01, dQ="QEP", grad_clip_max_amp=1.0)
    for _ in range(1500):
        optimizer.step(lambda: bowl(params))
    assert bowl(params) < 0.01


@pytest.mark.parametrize("cls", PSGD_CLASSES)
def test_fitting_after_the_step_uses_the_old_preconditioner(cls):
    params = parameters()
    unclipped = clipping(cls, math.inf)
    optimizer = cls(params, lr=1.0, preconditioner_init_scale=2.0, update_preconditioner_first=False, **unclipped)
    gradients = noise(params)
    expected = flat(optimizer.precondition(gradients))
    torch.testing.assert_close(moved_by(optimizer, params, gradients), expected.abs())
    assert not torch.equal(flat(optimizer.precondition(gradients)), expected)


@pytest.mark.parametrize("cls", PSGD_CLASSES)
def test_the_automatic_scale_survives_a_zero_start(cls):
    params = parameters()
    optimizer = cls(params, lr=0.01)
    feed(optimizer, params, noise(params, 0.0), curvature=0.0)
    assert 1e-3 < moved_by(optimizer, params, noise(params)).max() < 0.1


@pytest.mark.parametrize("make", VARIANTS)
@pytest.mark.parametrize(
    ("dtype", "scale"), [(torch.float32, 1e10), (torch.float32, 1e25), (torch.float16, 300), (torch.float16, 1e-3)]
)
def test_the_automatic_scale_normalises_extreme_gradients(make, dtype, scale):
    params = parameters(dtype=dtype)
    optimizer = make(params, lr=0.1)
    assert 0.03 < moved_by(optimizer, params, noise(params, scale), curvature=scale).max() < 1
    assert all(x.dtype == torch.float32 and x.isfinite().all() for x in state_tensors(optimizer))


@pytest.mark.parametrize("make", VARIANTS)
def test_clipping_works_past_the_range_of_the_norm(make):
    params = parameters()
    optimizer = make(params, lr=0.1, preconditioner_init_scale=1.0, **clipping(make))
    assert 0.01 < moved_by(optimizer, params, noise(params, 1e30), curvature=1e30).max() < 1
    assert finite(optimizer, params)


@pytest.mark.parametrize("cls", PSGD_CLASSES)
@pytest.mark.parametrize("master_weights", [False, True])
def test_master_weights_let_bfloat16_move(cls, master_weights):
    params = [torch.ones(4, 4, dtype=torch.bfloat16, requires_grad=True)]
    optimizer = cls(params, lr=1e-3, master_weights=master_weights, preconditioner_dtype=torch.float32)
    for _ in range(40):
        feed(optimizer, params, [torch.ones_like(params[0])])
    assert (params[0].max() < 0.995) == master_weights
    assert optimizer.state[params[0]]["Q"][0].dtype == torch.float32
    params[0].data.fill_(5.0)
    feed(optimizer, params, [torch.ones_like(params[0])])
    assert params[0].min() > 4.9


def test_third_order_procrustes_improves_symmetry_in_bfloat16():
    for _ in range(20):
        x = torch.randn(16, 16)
        q = (x @ x.T / 16 + torch.eye(16) + 0.01 * torch.randn(16, 16)).bfloat16()
        before = (q - q.T).float().norm()
        psgd.procrustes_step3(q)
        assert (q - q.T).float().norm() < before


def finite_differences(cls, params, **options):
    return cls(params, exact_hessian_vector_product=False, lr=0.0, lr_preconditioner=0.3, **options)


@pytest.mark.parametrize("cls", NEWTON_CLASSES)
@pytest.mark.parametrize(("offset", "dropout"), [(0.0, 0.5), (1e5, 0.0)])
def test_finite_differences_see_the_curvature(cls, offset, dropout):
    x = (offset + torch.randn(12)).requires_grad_()
    optimizer = finite_differences(cls, [x])
    for _ in range(400):
        optimizer.step(lambda: 2 * (x - offset).square().sum() + torch.dropout(x - offset, dropout, True).sum())
    torch.testing.assert_close(optimizer.precondition(torch.ones(12))[0], torch.full((12,), 0.25), rtol=0.1, atol=0)


@pytest.mark.parametrize("cls", NEWTON_CLASSES)
def test_finite_differences_restore_the_weights(cls):
    params = parameters(dtype=torch.bfloat16)
    start, optimizer = flat(params), finite_differences(cls, params)
    for _ in range(20):
        optimizer.step(lambda: bowl(params))
    outcomes = iter([1, 0])
    with pytest.raises(ZeroDivisionError):
        optimizer.step(lambda: bowl(params) * (1 / next(outcomes)))
    assert torch.equal(flat(params), start)


@pytest.mark.parametrize("make", VARIANTS)
def test_the_global_generator_is_left_alone(make):
    params, before = parameters(), torch.get_rng_state()
    optimizer = make(params, preconditioner_update_probability=0.5)
    for _ in range(3):
        optimizer.step(lambda: bowl(params))
    assert torch.equal(torch.get_rng_state(), before)


def test_the_default_seed_follows_manual_seed():
    def end(seed):
        torch.manual_seed(seed)
        params = parameters()
        psgd.KronNewton(params).step(lambda: bowl(params))
        return flat(params)

    assert torch.equal(end(1), end(1)) and not torch.equal(end(1), end(2))


@pytest.mark.parametrize("cls", NEWTON_CLASSES)
def test_exact_products_through_attention(cls):
    layer, x = torch.nn.TransformerEncoderLayer(8, 2, 8, 0.0, batch_first=True), torch.randn(2, 5, 8)
    optimizer = cls(layer.parameters(), grad_clip_max_norm=1.0)
    losses = [optimizer.step(lambda: (layer(x) - 1).square().mean()).item() for _ in range(5)]
    assert losses[-1] < losses[0]


@pytest.mark.parametrize("cls", PSGD_CLASSES)
def test_unused_frozen_linear_empty_and_late_parameters(cls):
    params = used, unused, frozen, linear, empty, late = parameters([(4, 3), (4, 3), (4, 3), (5,), (0, 3), (4, 3)])
    late.requires_grad_(False)
    optimizer = cls(params, momentum=0.9, weight_decay=0.1)

    def moving():
        before = [p.detach().clone() for p in params]
        optimizer.step(lambda: bowl([used, frozen, empty, late]) + linear.sum())
        return [not torch.equal(p, old) for p, old in zip(params, before)]

    assert moving() == [True, False, True, True, False, False]
    frozen.requires_grad_(False)
    late.requires_grad_(True)
    assert moving() == [True, False, False, True, False, True]
    optimizer.load_state_dict(optimizer.state_dict())
    optimizer.step(lambda: bowl([unused]))
    assert finite(optimizer, params)


@pytest.mark.parametrize("cls", PSGD_CLASSES)
@pytest.mark.parametrize(
    "options",
    [
        {"momentum": 1.0},
        {"momentum": -0.1},
        {"lr_params": -1},
        {"lr": math.nan},
        {"lr": 0.5, "lr_params": 0.2},
        {"lr_preconditioner": -1},
        {"damping": -1},
        {"betaL": 2},
        {"preconditioner_update_probability": 7},
        {"preconditioner_init_scale": 0},
        {"preconditioner_dtype": torch.int8},
    ],
    ids=str,
)
def test_bad_options_are_refused(cls, options):
    with pytest.raises(ValueError, match=next(iter(options)).removesuffix("_params")):
        cls(parameters(), **options)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: psgd.KronWhiten(parameters(), dQ="QQ"), "dQ must be one of"),
        (lambda: psgd.LRAWhiten(parameters(), whiten_grad=False), "momentum"),
        (lambda: psgd.LRANewton(parameters(), -1), "rank"),
        (lambda: psgd.DenseNewton(parameters([(100_000,)])), "40 GB.*max_parameters"),
        (lambda: psgd.DenseNewton(parameters(), max_parameters=5), "limit is 5"),
        (lambda: psgd.AccSGD(parameters(), kappa=0), "kappa"),
        (lambda: psgd.Kron(parameters(), lr=torch.tensor([0.1, 0.2])), "lr must be one number"),
        (lambda: psgd.register_geometry(psgd.Geometry("qeq", lambda q, step: q)), "built-in"),
        *[
            (lambda cls=cls: cls(parameters(dtype=torch.complex64)), "complex")
            for cls in (psgd.LRAWhiten, psgd.LRANewton, psgd.DenseNewton, psgd.Apollo)
        ],
    ],
)
def test_refusals_name_the_cause(make, message):
    with pytest.raises(ValueError, match=message):
        make()


def test_fitting_p_in_bfloat16_warns():
    with pytest.warns(UserWarning, match="risky"):
        psgd.KronWhiten(parameters(dtype=torch.bfloat16), dQ="PRO4P")


@pytest.mark.parametrize("cls", CLASSES)
def test_mixed_dtypes_and_tiny_models(cls):
    params = [*parameters([(2,)]), *parameters([(2,)], torch.float64), *parameters([(2,)], torch.bfloat16)]
    optimizer, before = cls(params, lr=0.01), bowl(params).item()
    for _ in range(10):
        step(optimizer, lambda: bowl(params))
    assert bowl(params) < before


@pytest.mark.parametrize("cls", [*WHITENING_CLASSES, psgd.Apollo, psgd.AccSGD])
def test_sparse_gradients_act_as_dense_ones(cls):
    ends = []
    for sparse in (False, True):
        torch.manual_seed(0)
        table = torch.nn.Embedding(9, 3, sparse=sparse)
        table(torch.tensor([1, 4])).square().sum().backward()
        cls(table.parameters()).step()
        ends.append(table.weight)
    assert torch.equal(*ends)


def test_apollo_rebound_warm_up_and_graph():
    def first_step(group_lr=None, **options):
        params = parameters([(3,)])
        optimizer = psgd.Apollo(params, **options)
        if group_lr:
            feed(optimizer, params, [torch.zeros(3)])
            optimizer.param_groups[0]["lr"] = group_lr
        moved = moved_by(optimizer, params, [torch.ones(3)])[0]
        assert not any(x.requires_grad for x in optimizer.state[params[0]].values() if torch.is_tensor(x))
        return float(moved)

    assert first_step(lr=0.01, rebound=0.01) == pytest.approx(first_step(lr=1.0))
    assert first_step(weight_decay=0.1) != first_step()
    warming = {"warmup": 10, "init_lr": 0.0}
    assert first_step(2.0, **warming) == pytest.approx(2 * first_step(1.0, **warming), rel=1e-4)


def test_accsgd_leaves_the_gradient_and_works_in_float16():
    (p,) = parameters([(3,)], torch.float16)
    p.data.fill_(1000)
    p.grad = torch.ones_like(p)
    psgd.AccSGD([p], weight_decay=0.1, kappa=1e5).step()
    assert p.isfinite().all() and p.grad.tolist() == [1, 1, 1]


@pytest.mark.parametrize("make", VARIANTS)
@settings(max_examples=25)
@given(
    shapes=st.lists(st.lists(st.integers(1, 5), max_size=4).map(tuple), min_size=1, max_size=3),
    dtype=st.sampled_from([torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.complex64]),
    exponents=st.lists(st.none() | st.integers(-30, 30), min_size=1, max_size=6),
    scale=st.sampled_from([None, 1.0]),
    momentum=st.sampled_from([0.0, 0.9]),
)
def test_any_gradients_give_bounded_steps_and_finite_state(make, shapes, dtype, exponents, scale, momentum):
    torch.manual_seed(0)
    if dtype.is_complex and "Kron" not in make.func.__name__:
        dtype = torch.float32
    params = [torch.zeros(shape, dtype=dtype, requires_grad=True) for shape in shapes]
    optimizer = make(params, lr=0.1, preconditioner_init_scale=scale, momentum=momentum, **clipping(make))
    for exponent in exponents:
        size = 0.0 if exponent is None else min(10.0**exponent, torch.finfo(dtype).max / 100)
        assert moved_by(optimizer, params, noise(params, size), size).max() <= 0.11 * math.sqrt(len(flat(params)))
        assert finite(optimizer, params)
