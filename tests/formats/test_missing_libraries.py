"""Loading without the optional h5py and isal."""

import gzip
import io

import numpy as np

from tests.support.assertions import assert_tensors_identical
from tests.support.environment import DATA, run_python
from tests.support.inputs import make_random_array
from tests.support.mat_files import encode_mat

# Large enough for the inflater to start threads.
WEIGHTS = {"w": make_random_array(1500, 1500) / 100}


def test_files_load_without_h5py_and_isal(tmp_path):
    np.savez(stored := io.BytesIO(), **WEIGHTS)
    np.savez_compressed(deflated := io.BytesIO(), **WEIGHTS)
    files = [
        stored.getvalue(),
        deflated.getvalue(),
        encode_mat(WEIGHTS, "v5"),
        encode_mat(WEIGHTS, "v7"),
    ]
    files.append(gzip.compress(files[0], 1))
    paths = [tmp_path / str(index) for index in range(len(files))]
    for path, data in zip(paths, files, strict=True):
        path.write_bytes(data)
    code = """
        import sys
        sys.modules.update(h5py=None, isal=None)
        import gpuweights as gw
        for path in sys.argv[2:]:
            gw.save(gw.load(path, threads=2), path + ".npz.gz")
        assert gw.load(sys.argv[1])
    """
    run_python(code, DATA / "mindir/dtypes/dtypes_crc.ckpt", *paths)
    for path in paths:
        output = gzip.decompress(path.with_suffix(".npz.gz").read_bytes())
        assert_tensors_identical(dict(np.load(io.BytesIO(output))), WEIGHTS)


def test_v73_without_h5py_names_cause_and_fix():
    code = r"""
        import sys
        sys.modules["h5py"] = None
        import gpuweights as gw
        header = b"MATLAB 7.3 MAT-file".ljust(124) + b"\0\2IM"
        for function in (gw.load, gw.open, gw.inspect, gw.load_model):
            try:
                function(header + bytes(1000))
            except gw.UnsupportedError as error:
                print(error)
    """
    lines = run_python(code).stdout.splitlines()
    assert len(lines) == 4
    assert all("pip install h5py" in line and "-v7" in line for line in lines)
