"""In these logs, the true step is from x to x + 1."""

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dualrl_plugins import Dataset

pytestmark = pytest.mark.filterwarnings("ignore::dualrl_plugins.data.dataset.DataWarning")
REST = "action,reward,terminated,truncated"


@pytest.fixture
def steps(tmp_path):
    def read(text, **options):
        (tmp_path / "log.csv").write_text(text.replace(" ", "\n"))
        data = Dataset.load(tmp_path / "log.csv", **options).for_env()
        now, then = (
            rows.reshape(len(data), -1)[:, 0] for rows in (data.observations, data.next_observations)
        )
        return " ".join(
            f"{a:g}>{'end' if end else f'{b:g}'}"
            for a, b, end in zip(now, then, data.terminations, strict=True)
        )

    return read


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (
            f"step,env_id,obs,{REST} 0,0,0,0,1,0,0 0,1,10,1,1,0,0 1,0,1,0,1,1,0 "
            "1,1,11,1,1,0,0 0,0,5,0,1,1,0 2,1,12,1,1,1,0",
            "0>1 1>end 5>end 10>11 11>12 12>end",
        ),
        (f"env,obs,{REST} 0,0,0,1,0,0 1,10,1,1,0,0 0,1,0,1,1,0 1,11,1,1,1,0", "0>1 1>end 10>11 11>end"),
        (
            f"episode,env_id,obs,{REST} 0,0,0,0,1,0,0 0,1,10,1,1,0,0 0,0,1,0,1,1,0 0,1,11,1,1,1,0",
            "0>1 1>end 10>11 11>end",
        ),
        (f"step,obs,{REST} 2,2,0,1,1,0 1,1,0,1,0,0 0,0,1,1,0,0", "0>1 1>2 2>end"),
        (f"step,obs,{REST} 1,6,0,1,1,0 0,5,0,1,0,0 1,1,0,1,1,0 0,0,1,1,0,0", "0>1 1>end 5>6 6>end"),
        (f"step,obs,{REST} 0,0,0,1,0,0 1,1,1,1,0,0 5,5,0,1,0,0 6,6,1,1,1,0", "0>1 5>6 6>end"),
        (
            f"episode,t,obs,{REST} 0,0.0,0,0,1,0,0 0,0.1,1,1,1,0,0 0,0.5,5,0,1,0,0 0,0.6,6,1,1,1,0",
            "0>1 5>6 6>end",
        ),
        (f"episode,T,obs,{REST} 0,21.5,0,0,1,0,0 0,19.5,1,1,1,0,0 0,20.5,2,1,1,1,0", "0>1 1>2 2>end"),
        ("obs,next_obs,action,is_terminal 0,1,0,False 1,2,1,True 0,1,0,False", "0>1 1>end 0>1"),
        ("obs,action,terminated,truncated 0,0,f,N 1,1,t,N", "0>1 1>end"),
        (
            "episode,obs,next_obs,action,truncated 0,0,1,0,0 0,1,2,1,0 1,0,1,0,0 1,1,2,1,0",
            "0>1 1>end 0>1 1>2",
        ),
        ("episode,obs,action 0,0,0 0,1,1 1,5,0 1,6,0", "0>1 5>6"),
        ("episode,obs,action,reward 0,0,0,1 0,1,1,1 0,2,, 1,5,0,1 1,6,0,1", "0>1 1>2 5>6"),
        ("obs,action,reward,terminated,truncated 0,0,1,0,0 1,,,1,0 5,1,1,0,1 6,,,,", "0>end 5>6"),
        ("episode,obs,action,terminated 0,0,0,0 0,1,0,1 0,1,0,1 1,5,0,0 1,6,0,1", "0>1 1>end 5>6 6>end"),
        (
            "user_id,date,obs,action a,2024-01-31,0,0 b,2024-01-31,5,0 "
            "a,2024-02-29,1,0 b,2024-02-29,6,0 a,2024-03-31,2,0 a,2024-05-31,4,0",
            "0>1 1>2 5>6",
        ),
        (
            "shop_id,date,obs,action a,20240104,0,0 a,20240105,1,0 a,20240108,2,0 "
            "a,20240109,3,0 a,20240111,5,0 b,20240104,9,0",
            "0>1 1>2 2>3",
        ),
        (
            "user,date,obs,action a,14/01/24,1,0 a,13/01/24,0,0 a,01/03/24,2,0 a,09/09/24,3,0 b,01/01/24,9,0",
            "0>1 1>2 2>3",
        ),
    ],
)
def test_true_transitions(steps, text, expected):
    assert steps(text) == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (f"step,obs,{REST} 0,0,0,1,0,0 0,10,1,1,0,0 1,1,0,1,1,0 1,11,1,1,1,0", "interleaved.*'episodes'"),
        (f"lane_id,obs,{REST} 0,0,0,1,0,0 1,10,1,1,0,0 0,1,0,1,1,0 1,11,1,1,1,0", "whether lane_id tells"),
        (f"episode,obs,{REST} 0,1,0,1,1,0 0,0,1,1,0,0", "newest rows"),
        (f"episode,day,obs,{REST} 0,2,2,0,1,1,0 0,0,0,0,1,0,0 0,1,1,0,1,0,0", "steps=day"),
        (
            "episode,step,obs,action a,0,0,0 b,0,0,0 a,1,1,0 b,1,1,0 a,0,0,0",
            "row 4: it repeats the step of row 0",
        ),
        ("episode,date,obs,action a,01/02/2024,0,0 a,01/03/2024,1,0", "day or the month"),
        ("obs,action,done 0,0,0 1,0,1", "ends='terminated'"),
        ("0.1,0.5,1 0.2,0.5,0", "no header"),
        (",segment,item,click 0,a,2,0", "the columns are segment, item, click"),
        ("obs_x,obs_v,next_obs_0,next_obs_1,action 0,0,1,1,0", "pair with"),
    ],
)
def test_an_ambiguous_log_names_the_way_out(steps, text, message):
    with pytest.raises(ValueError, match=message):
        steps(text)


def test_the_ways_out_work(steps):
    text = "obs,action,done 0,0,0 1,0,1 5,0,0 6,0,0 7,0,1"
    assert steps(text, ends="terminated") == "0>1 1>end 5>6 6>7 7>end"
    assert steps(text, ends="truncated") == "0>1 5>6 6>7"
    assert steps(text, ends="early") == "0>1 1>end 5>6 6>7"
    assert steps("obs,action,reward 0,0,1 5,1,0", one_step=True) == "0>end 5>end"
    by_place = {"observations": [0, 1], "actions": 2, "terminations": 3, "truncations": 4}
    for header in ("", "x,v,a,end,cut ", "0,1,2,3,4 "):
        assert steps(f"{header}0,1,2,0,0 1,1,0,1,0", columns=by_place) == "0>1 1>end"
    days = f"day,obs,{REST} 0,0,0,1,0,0 1,1,0,1,0,0 2,2,0,1,0,0 9,3,0,1,1,0"
    assert steps(days, columns={"order": "day"}) == "0>1 1>2 2>3 3>end"


def test_a_log_that_just_stops_gets_no_termination_from_the_env(steps):
    text = "episode,obs_0,obs_1,action 0,-1,0.,0 0,0,0.,1"
    assert steps(text, env=gym.make("MountainCar-v0")) == "-1>0"


def test_next_observations_pair_by_name():
    table = {"obs_x": [0.0], "obs_v": [50.0], "next_obs_x": [1.0], "next_obs_v": [51.0], "action": [0]}
    for chosen, expected in ((["obs_x", "obs_v"], [1, 51]), (["obs_v", "obs_x"], [51, 1]), (["obs_x"], [1])):
        assert Dataset.from_frame(table, columns={"observations": chosen}).next_observations.tolist() == [
            expected
        ]


def test_bookkeeping_stays_out_of_the_observation():
    extras = {"state_updated_at": [900], "obs_id": [7], "observation.state_is_pad": [False]}
    assert Dataset.from_frame({"obs_x": [0.5], "action": [0]} | extras).observations.tolist() == [[0.5]]
    extras = {"Unnamed: 0": [0], "orderId": [7], "signup": ["2024-01-01"]}
    assert Dataset.from_frame({"x": [0.5], "action": [0]} | extras).observations.tolist() == [[0.5]]


@settings(max_examples=25, derandomize=True, deadline=None)
@given(st.integers(0, 999), st.sampled_from(["step", "date"]))
def test_no_order_of_rows_and_no_gap_makes_a_false_step(seed, clock):
    rng = np.random.default_rng(seed)
    who, day = np.divmod(np.arange(60), 20)
    when = day if clock == "step" else pd.to_datetime(day, unit="D")
    frame = pd.DataFrame({"customer_id": who, clock: when, "obs": 100.0 * who + day, "action": 0})
    frame = frame.iloc[rng.permutation(60)[:55]]
    data = Dataset.from_frame(frame).for_env()
    assert (data.next_observations == data.observations + 1).all()
    assert len(data) == np.isin(frame.obs + 1, frame.obs).sum()
