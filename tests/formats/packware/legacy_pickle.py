"""Write DataFrame pickles in the layout of pandas 0.23 to 0.25, which current pandas cannot produce."""

import pickle

import numpy as np


class _Global:
    def __init__(self, module, name):
        self.module, self.name = module, name

    def __call__(self):
        raise NotImplementedError("pickle only requires that this be callable")


class PickledCall:
    """Pickles as a call of `module.name`, which need not exist."""

    def __init__(self, function, *arguments, state=None):
        self.function, self.arguments, self.state = make_global(function), arguments, state

    def __reduce__(self):
        return self.function, self.arguments, self.state


def make_global(qualified_name):
    return _Global(*qualified_name.rsplit(".", 1))


class _LegacyPickler(pickle._Pickler):
    def save(self, value, save_persistent_id=True):
        if value is np._core.multiarray._reconstruct or value is np._core.multiarray.scalar:
            value = _Global("numpy.core.multiarray", value.__name__)
        if isinstance(value, PickledCall) and not value.arguments:
            self.save(value.function)
            self.write(pickle.EMPTY_TUPLE + pickle.NEWOBJ)
            self.save(value.state)
            self.write(pickle.BUILD)
        elif not isinstance(value, _Global):
            super().save(value, save_persistent_id)
        elif self.proto < 4:
            self.write(pickle.GLOBAL + f"{value.module}\n{value.name}\n".encode())
        else:
            self.save(value.module)
            self.save(value.name)
            self.write(pickle.STACK_GLOBAL)


def dump_pickle(value, path, protocol=4):
    with path.open("wb") as file:
        _LegacyPickler(file, protocol).dump(value)
    return path


def make_raw_array(shape, dtype, content):
    """Return a picklable array whose `shape`, `dtype` and `content` are not checked against each other."""
    reconstruct = ("numpy.core.multiarray._reconstruct", make_global("numpy.ndarray"), (0,), b"b")
    return PickledCall(*reconstruct, state=(1, shape, dtype, False, content))


def make_legacy_frame(names, blocks, row_count):
    """Return a picklable frame with the columns `names`. Each of `blocks` is (placement, (columns, rows) values)."""

    def make_index(class_name, data):
        return PickledCall(
            "pandas.core.indexes.base._new_Index", make_global(f"pandas.core.indexes.{class_name}"), {"data": data}
        )

    labels = np.array(names, object)
    axes = [make_index("base.Index", labels), make_index("numeric.Int64Index", np.arange(row_count) + 100_000)]
    block_state = {"axes": axes, "blocks": [{"values": values, "mgr_locs": indices} for indices, values in blocks]}
    state = (axes, [values for _, values in blocks], [], {"0.14.1": block_state})
    manager = PickledCall("pandas.core.internals.managers.BlockManager", state=state)
    return PickledCall("pandas.core.frame.DataFrame", state={"_data": manager, "_typ": "dataframe", "_metadata": []})


def make_consolidated_frame(columns):
    """Return a picklable frame of the mapping `columns`, with one block per dtype, as pandas consolidates them."""
    arrays = [np.array(values, object) if isinstance(values, list) else values for values in columns.values()]
    blocks = []
    for dtype in dict.fromkeys(array.dtype for array in arrays):
        indices = np.flatnonzero([array.dtype == dtype for array in arrays])
        blocks.append((indices, np.array([arrays[index] for index in indices], dtype)))
    return make_legacy_frame(list(columns), blocks, len(arrays[0]))
