"""Time real DDP with PyTorch's future-based all-reduce hook, in Python, beside DDP without a hook.

    python benchmarks/ddp_hooks.py [--device cuda] [--model resnet50] [--rounds 8] [--steps 20]

DDP without a hook is measured twice, which shows how large a difference is noise.
"""

import argparse

from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from tqdm import tqdm

from streamschool import Ranks, draw
from streamschool.course.ddp import Workload, time_hooks

HOOKS = {"built in": None, "future-based hook": allreduce_hook, "built in, again": None}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--device", default="auto", choices=["auto", "cpu", "cuda"])
    parser.add_argument("--model", choices=["resnet50", "small"], help="default: resnet50 on a GPU")
    parser.add_argument("--rounds", type=int, default=8)
    parser.add_argument("--steps", type=int, default=20, help="in each round")
    args = parser.parse_args()

    with (
        Ranks(device=args.device, timeout=600) as ranks,
        tqdm(total=args.rounds * len(HOOKS), disable=None) as bar,
    ):
        workload = Workload(args.model or ("resnet50" if ranks.device == "cuda" else "small"))
        timed = ranks.run(
            time_hooks, workload, HOOKS, args.rounds, args.steps, on_publish=lambda *_: bar.update()
        )[0]
    rows = [
        {
            "variant": name,
            **{f"p{percent}": result.percentile("step", percent) for percent in (25, 50, 75, 95)},
            "median against built in": result.percentile("step", 50)
            / timed["built in"].percentile("step", 50)
            - 1,
            "samples/s": result.samples_per_second,
        }
        for name, result in timed.items()
    ]
    title = f"{workload.name} at batch {workload.batch_size}, ms a step over {args.rounds * args.steps} steps"
    formats = dict.fromkeys(rows[0], ".2f") | {"median against built in": "+.2%"}
    print(draw.table(rows, title=title, label=f"measured on {ranks.hardware}", formats=formats))


if __name__ == "__main__":
    main()
