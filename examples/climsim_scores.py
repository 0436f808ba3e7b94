"""ClimSim's table of MAE, RMSE, R2 and bias, by the method of Yu et al. (2023).

The truth comes from the E3SM-MMF.mlo.*.nc files beside the inputs. Without those, the published
LSTM stands in for it, and the model that is scored is that LSTM on air half a degree warmer.
R2 is against each column's own changes in time, so it means little on only a few steps.
"""

import climsim
import xarray as xr

import ftorch_dask as fd

G, CP, LV, WATER_DENSITY, STEP = 9.80616, 1004.64, 2.501e6, 1e3, 1200
TO_ENERGY = {"ptend_t": CP, "ptend_q0001": LV} | {
    name: LV * WATER_DENSITY if "PREC" in name else 1 for name in climsim.SCALARS
}


def in_watts(fields, data):
    """Give each target in W m-2, times its column's area over the mean area."""
    interfaces = data.hyai * data.P0 + data.hybi * data.state_ps
    mass = interfaces.diff("ilev").drop_vars("ilev").rename(ilev="lev") / G
    scaled = {
        name: fields[name].astype(float) * factor * (mass if "lev" in fields[name].dims else 1)
        for name, factor in TO_ENERGY.items()
    }
    return (xr.Dataset(scaled) * (data.area / data.area.mean())).drop_attrs()


def table(predicted, truth, data):
    """Score each column and level over time, and then take plain means of those scores."""
    scores = fd.score(in_watts(predicted, data), in_watts(truth, data), "time", weights="none")
    means = scores.sel(metric=["mae", "rmse", "r2", "bias"]).mean(["ncol", "lev"], skipna=False)
    return means.compute().to_dataframe().T


def targets(files, data):
    """Read the truth. The output files have the state after each step, and not its tendency."""
    after = xr.open_mfdataset(files, combine="nested", concat_dim="time", data_vars="all")
    changes = {f"ptend_{x}": after[f"state_{x}"] - data[f"state_{x}"] for x in ("t", "q0001")}
    return after.assign({name: x / STEP for name, x in changes.items()})


def main():
    data, lstm = climsim.open_steps(), climsim.lstm()
    files = [x.with_name(x.name.replace(".mli.", ".mlo.")) for x in climsim.raw_files()]
    if all(file.exists() for file in files):
        predicted, truth = lstm(data), targets(files, data)
    else:
        print("There are no mlo files, so this is a warmer LSTM against the LSTM itself.")
        predicted, truth = lstm(data.assign(state_t=data.state_t + 0.5)), lstm(data)
    print(table(predicted, truth, data).to_string(float_format="{:.4g}".format))


if __name__ == "__main__":
    main()
