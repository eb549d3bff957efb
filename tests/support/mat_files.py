"""Writes MatConvNet files of every generation, with SciPy and h5py."""

import io

import numpy as np

from tests.support.environment import import_or_skip

_MATLAB_CLASSES = {"O": "cell", "f": "single", "d": "double", "?": "logical"}


def make_cell(items):
    array = np.empty((1, len(items)), object)
    for index, item in enumerate(items):
        array[0, index] = item
    return array


def make_struct_array(rows):
    array = np.empty((1, len(rows)), [(name, object) for name in rows[0]])
    for index, row in enumerate(rows):
        for name, value in row.items():
            array[name][0, index] = value
    return array


def to_matlab_filters(oihw):
    """Return `oihw` as MATLAB stores filters: HWIO, without trailing axes of size 1."""
    array = oihw.transpose(2, 3, 1, 0)
    while array.ndim > 2 and array.shape[-1] == 1:
        array = array[..., 0]
    return array


def make_dag_layer(name, layer_type, inputs, outputs, params=(), **options):
    lists = {
        "inputs": make_cell(inputs),
        "outputs": make_cell(outputs),
        "params": make_cell(params),
    }
    return {"name": name, "type": layer_type, **lists, "block": options}


def make_dag(layers, **params):
    values = [{"name": name, "value": value, "learningRate": 1.0} for name, value in params.items()]
    return {
        "params": make_struct_array(values) if values else [],
        "layers": make_struct_array(layers),
    }


def encode_mat(variables, version="v7"):
    output = io.BytesIO()
    if version != "v7.3":
        import_or_skip("scipy.io").savemat(output, variables, do_compression=version == "v7")
        return output.getvalue()
    with import_or_skip("h5py").File(output, "w", userblock_size=512) as file:
        file.create_group("#refs#")
        for name, value in variables.items():
            _write_hdf5_value(file, name, value)
    return b"MATLAB 7.3 MAT-file".ljust(124) + b"\0\2IM" + output.getvalue()[128:]


def _write_hdf5_references(file, items):
    group = file["#refs#"]
    references = [
        _write_hdf5_value(group, f"r{id(items)}-{len(group)}", item).ref
        for item in items.ravel("F")
    ]
    return np.array(references, import_or_skip("h5py").ref_dtype).reshape(items.shape[::-1])


def _write_hdf5_array(group, name, array):
    """Return the new dataset and its MATLAB class."""
    class_name = _MATLAB_CLASSES.get(array.dtype.char, array.dtype.name)
    if not array.size:
        dataset = group.create_dataset(name, data=np.array(array.shape, "u8"))
        dataset.attrs["MATLAB_empty"] = np.uint8(1)
        return dataset, class_name
    if class_name == "cell":
        data = _write_hdf5_references(group.file, array)
    else:
        data = array.T.astype("u1") if class_name == "logical" else array.T
    compression = "gzip" if array.size > 999 else None
    return group.create_dataset(name, data=data, compression=compression), class_name


def _write_hdf5_value(group, name, value):
    if isinstance(value, str):
        codes = np.array([[ord(character)] for character in value], "u2")
        node, class_name = group.create_dataset(name, data=codes), "char"
    elif isinstance(value, dict):
        node, class_name = group.create_group(name), "struct"
        for field_name, field in value.items():
            _write_hdf5_value(node, field_name, field)
    elif (array := np.atleast_2d(value)).dtype.names:
        node, class_name = group.create_group(name), "struct"
        for field_name in array.dtype.names:
            node[field_name] = _write_hdf5_references(group.file, array[field_name])
    else:
        node, class_name = _write_hdf5_array(group, name, array)
    node.attrs["MATLAB_class"] = np.bytes_(class_name)
    return node
