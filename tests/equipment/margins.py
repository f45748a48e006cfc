"""Print the largest errors that the catalogue's calls have on the default device, beside their tolerances."""

import argparse
import sys

import numpy as np
import paddle

from tests.equipment.catalogue import ENTRIES, ORACLE, Dice, names
from tests.equipment.tolerances import Tolerance, least_tolerance


def observed(name, device, seeds):
    """By output and tolerance, the least tolerance that all calls meet. Every other call has one token."""
    found = {}
    for seed in range(seeds):
        call = ENTRIES[name].make(Dice(seed, **{"tokens": 1} if seed % 2 else {}))
        if call.tolerances:
            actual, expected = call.without_near_ties(call.run(device), call.run(ORACLE))
            for key in call.tolerances.items():
                found[key] = np.maximum(found.get(key, 0), least_tolerance(actual[key[0]], expected[key[0]]))
    return found


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.equipment.margins", description=__doc__)
    parser.add_argument("prefixes", nargs="*", default=[""], help="starts of the catalogue's names")
    parser.add_argument("--seeds", type=int, default=8, help="calls of each entry (default: 8)")
    args = parser.parse_args()
    device, exceeded = paddle.get_device(), False
    paddle.set_device("cpu")
    print(f"{'entry[output]: error / bound':44}", *(f"{field:>17}" for field in Tolerance._fields))
    for name in names("cpu" if device == "cpu" else "gpu", lambda entry: entry.name.startswith(tuple(args.prefixes))):
        for (index, tolerance), errors in observed(name, device, args.seeds).items():
            exceeded |= (over := any(errors > tolerance))
            cells = (f"{error:.1e} / {bound:.1e}" for error, bound in zip(errors, tolerance, strict=True))
            print(f"{f'{name}[{index}]':44}", *cells, *["EXCEEDED"] * over, flush=True)
    return exceeded


if __name__ == "__main__":
    sys.exit(main())
