import json
import math
from pathlib import Path

import pytest

from truestep import schedules as s
from truestep.errors import InputError

REFERENCE = Path(__file__).parent / "reference"
CASES = [
    case
    for name in ("schedules_mindspore.json", "schedules_paddle.json")
    for case in json.loads((REFERENCE / name).read_text())["cases"]
]


def ours(function, a):
    """The schedule that a user would write in place of a MindSpore, MindCV or Paddle call."""
    n, lr = a.get("step_per_epoch"), a.get("learning_rate")
    match function.rsplit(".", 1)[-1]:
        case "create_scheduler":
            return s.mindcv(**a)
        case "cosine_decay_lr":
            return s.stair(s.cosine(a["max_lr"], a["decay_epoch"] * n, min_lr=a["min_lr"]), n)
        case "warmup_lr":
            return s.stair(s.warmup(s.constant(lr), a["warmup_epoch"] * n), n)
        case "piecewise_constant_lr":
            return s.piecewise(a["learning_rates"], a["milestone"][:-1])
        case "exponential_decay_lr":
            shape = s.step_decay if a["is_stair"] else s.exponential
            return s.stair(shape(lr, a["decay_epoch"] * n, decay_rate=a["decay_rate"]), n)
        case "polynomial_decay_lr":
            steps, end = a["decay_epoch"] * n, a["end_learning_rate"]
            return s.stair(s.polynomial(lr, steps, power=a["power"], min_lr=end), n)
        case "NoamDecay":
            return s.noam(lr, a["warmup_steps"], width=a["d_model"], first_step=0)
        case "CosineAnnealingDecay":
            return s.cosine_annealing(lr, a["T_max"], min_lr=a["eta_min"])
        case "LinearWarmup":
            start = a["start_lr"] / a["end_lr"]
            return s.warmup(ours("CosineAnnealingDecay", lr), a["warmup_steps"], start_factor=start)
        case "MultiStepDecay":
            return s.multi_step(lr, a["milestones"], decay_rate=a["gamma"])
        case "PiecewiseDecay":
            return s.piecewise(a["values"], a["boundaries"])
        case "ExponentialDecay":
            return s.exponential(lr, 1, decay_rate=a["gamma"])
        case "PolynomialDecay":
            options = {"power": a["power"], "min_lr": a["end_lr"], "cycle": a["cycle"]}
            return s.polynomial(lr, a["decay_steps"], **options)


def rates(schedule, steps):
    return [schedule(step) for step in range(steps)]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["function"])
def test_matches_the_original(case):
    schedule = ours(case["function"], case["args"])
    assert rates(schedule, len(case["lr"])) == pytest.approx(case["lr"], abs=1e-9, rel=0)


def test_zoo_step_warms_up_from_the_first_step_and_keeps_its_milestones():
    schedule = s.warmup_step(1.0, 2, milestone_epochs=[3, 4], warmup_epochs=2)
    assert rates(schedule, 10) == pytest.approx([0.25, 0.5, 0.75, 1, 1, 1, 0.1, 0.1, 0.01, 0.01])


def test_zoo_cosine_moves_by_epoch_and_is_not_delayed():
    schedule = s.warmup_cosine(1.0, 2, decay_epochs=3, warmup_epochs=1, min_lr=0.2)
    assert rates(schedule, 8) == pytest.approx([0.5, 1, 0.8, 0.8, 0.4, 0.4, 0.2, 0.2])


def test_zoo_poly():
    schedule = s.warmup_poly(0.1, 6, warmup_steps=2, start_lr=0.02)
    assert rates(schedule, 8) == pytest.approx([0.02, 0.06, 0.1, 0.05625, 0.025, 0.00625, 0, 0])


def test_zoo_drop():
    schedule = s.drop(1.0, 10)
    assert [schedule(i) for i in (49, 50, 149, 150)] == pytest.approx([1, 0.1, 0.1, 0.01])


def test_gru():
    schedule = s.gru(0.001, 1300)
    late = 0.001 * (0.5 * 0.5 * (1 + math.cos(0.94 * math.pi * 0.8)) + 1e-5)
    expected = [0.001 / 3, 0.002 / 3, late, 1e-8]
    assert [schedule(i) for i in (0, 150, 800, 5000)] == pytest.approx(expected)


def test_noam_peaks_at_the_end_of_the_warmup():
    table = rates(s.noam(2.0, 8000, width=512), 16000)
    assert table.index(max(table)) == 7999
    assert table[0] == pytest.approx(2 * 512**-0.5 * 8000**-1.5)
    assert table[-1] == pytest.approx(2 / math.sqrt(512 * 16000))


def test_thor_gives_the_published_values_at_epoch_ten():
    assert s.thor_damping(0.03, 5004)(50039) == pytest.approx(0.0261)
    assert s.thor_rate(0.045, 5004)(50039) == pytest.approx(0.0178456, abs=1e-7)


def test_thor_rate_halves_twice():
    halved, plain = s.thor_rate(0.045, 10), s.thor_rate(0.045, 10, halve_at_epochs=())
    assert [halved(i) / plain(i) for i in (388, 389, 398, 399)] == [1, 0.5, 0.5, 0.25]


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: s.cosine(0.1, 0), "decay_steps must be a whole number of at least 1, got 0"),
        (lambda: s.cosine(0.1, 2.5), "decay_steps .* 2.5"),
        (lambda: s.constant("1e-4"), "lr .* '1e-4'"),
        (lambda: s.constant(True), "lr .* True"),
        (lambda: s.polynomial(math.nan, 5), "lr .* nan"),
        (lambda: s.warmup(0.1, 5), r"constant\(lr\)"),
        (lambda: s.multi_step(0.1, [6, 3]), "rising order"),
        (lambda: s.piecewise([0.1, 0.01], [3, 9]), "one more rate"),
        (lambda: s.mindcv(4, "cosine_decy", lr=0.1), "Did you mean 'cosine_decay'"),
        (lambda: s.mindcv(4, "multi_step_decay", lr=0.1), "needs milestones"),
    ],
)
def test_bad_arguments_are_named_when_the_schedule_is_built(build, message):
    with pytest.raises((InputError, TypeError), match=message):
        build()


def test_wsd_rises_holds_and_falls_to_zero():
    rates = [0, 2, 4, 4, 4, 4, 4, 3, 2, 1, 0, 0]
    assert list(map(s.wsd(4, 10, 2, 4), range(12))) == rates
    in_shares = s.wsd(4, 1, 0.2, 0.4)
    assert [in_shares(step / 10) for step in range(12)] == pytest.approx(rates)
    assert s.wsd(4, 10, 0, 0)(0) == s.wsd(4, 10, 0, 0)(9) == 4
    with pytest.raises(ValueError, match="together exceed total_steps=10"):
        s.wsd(4, 10, 6, 5)
