"""Microseconds a call for YOG's `to_torchscript` file, beside a wrapper that is written by hand.

python benchmarks/torchscript.py

Both files are loaded as FTorch loads them, and take and give the same column-major float64 arrays.
They are called from Python, whose own cost is in both times, on one thread.
"""

import statistics
import sys
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np
import torch

sys.path.append(str(Path(__file__).parents[1] / "examples"))
import published

CALLS, ROUNDS = 100, 41


class ByHand(torch.nn.Module):
    """The fewest of torch's calls that do it: one join, one scaling each way, and one split."""

    def __init__(self):
        super().__init__()
        file = published.open_file("yog/NN_weights_YOG_convection.nc")
        self.network, self.widths = published.yog_network(), [30, 29, 29, 30, 30]
        self.mean = torch.tensor(file.fscale_mean.values).double()
        self.std = torch.tensor(file.fscale_stnd.values).double()
        self.out_mean = torch.tensor(np.repeat(file.oscale_mean.values, self.widths)).float()
        self.out_std = torch.tensor(np.repeat(file.oscale_stnd.values, self.widths)).float()

    def forward(self, T, q, distance):
        x = (torch.cat([T, q, distance.unsqueeze(1)], 1) - self.mean) / self.std
        y = self.network(x.float()) * self.out_std + self.out_mean
        heating, t_flux, q_flux, autoconversion, sedimentation = y.split(self.widths, 1)
        return heating, t_flux, q_flux, autoconversion, sedimentation


def main():
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        published.yog().to_torchscript(f"{folder}/ours.pt")
        torch.jit.script(ByHand()).save(f"{folder}/by_hand.pt")
        files = [torch.jit.load(f"{folder}/{name}.pt").eval() for name in ("ours", "by_hand")]
    profiles = published.yog_profiles()[0].transpose("time", ...)
    print("columns  to_torchscript  by hand  ratio")
    for count in (1, 16, 128):
        arrays = profiles["T"][:count], profiles.q[:count], np.zeros(count)
        given = [torch.from_numpy(np.array(x, "float64", order="F")) for x in arrays]
        seconds = [], []
        with torch.no_grad():
            torch.testing.assert_close(*(file(*given) for file in files), rtol=1e-5, atol=0)
            for _ in range(ROUNDS):
                for file, found in zip(files, seconds, strict=True):
                    start = time.perf_counter()
                    for _ in range(CALLS):
                        file(*given)
                    found.append((time.perf_counter() - start) / CALLS)
        ours, theirs = (1e6 * statistics.median(each) for each in seconds)
        print(f"{count:7}  {ours:14.1f}  {theirs:7.1f}  {ours / theirs:5.2f}")


if __name__ == "__main__":
    main()
