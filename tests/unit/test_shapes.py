"""Extents, shapes and value meshes. NumPy's arrays are the oracle for every reshaping."""

import itertools
import math
import pickle

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mesh_client.value_mesh import ValueMesh
from mesh_server.model.extent import Extent, Point
from mesh_server.model.shape import Shape, Slice

untimed = settings(deadline=None)
GRID = Shape.from_sizes({"hosts": 2, "gpus": 8})

sizes_lists = st.lists(st.integers(1, 6), max_size=4)


def labelled(sizes):
    return {f"d{axis}": size for axis, size in enumerate(sizes)}


def numbered(sizes):
    return np.arange(math.prod(sizes)).reshape(sizes)


def selections(size):
    bounds = st.none() | st.integers(-size - 1, size + 1)
    ranges = st.builds(slice, bounds, bounds, st.none() | st.integers(1, 3))
    return st.integers(0, size - 1) | ranges.filter(lambda chosen: range(size)[chosen])


def draw_selection(draw, extent):
    """Return keywords that select from some dimensions, and the same selection as an index."""
    chosen = {label: draw(selections(n)) for label, n in extent.items() if draw(st.booleans())}
    return chosen, (*(chosen.get(label, slice(None)) for label in extent), ...)


def draw_split(draw, shape, array, outer, inner):
    axis = draw(st.integers(0, array.ndim - 1))
    size = array.shape[axis]
    factor = draw(st.sampled_from([n for n in range(1, size + 1) if size % n == 0]))
    sizes = {outer: size // factor, inner: factor}
    stated = {label: sizes[label] for label in draw(st.sets(st.sampled_from([*sizes]), min_size=1))}
    return (
        shape.split(**{shape.labels[axis]: (outer, inner)}, **stated),
        array.reshape(*array.shape[:axis], *sizes.values(), *array.shape[axis + 1 :]),
    )


def evenly_spaced(array):
    return len(set(np.diff(array.ravel()))) <= 1


@st.composite
def views(draw):
    """A shape after a few reshapings, with the array of ranks after the same ones."""
    sizes = draw(sizes_lists)
    shape, array = Shape.from_sizes(labelled(sizes)), numbered(sizes)
    steps = draw(st.lists(st.sampled_from(["select", "select", "split", "flatten"]), max_size=4))
    for turn, step in enumerate(steps):
        if step == "select":
            chosen, index = draw_selection(draw, shape.extent)
            shape, array = shape.select(**chosen), array[index]
        elif step == "split" and array.ndim:
            shape, array = draw_split(draw, shape, array, f"outer{turn}", f"inner{turn}")
        elif step == "flatten" and evenly_spaced(array):
            shape, array = shape.flatten(f"flat{turn}"), array.ravel()
    return shape, array


def assert_finds_exactly(ndslice, ranks):
    positions = {rank: position for position, rank in enumerate(ranks)}
    for rank in range(-2, max(ranks) + 40):
        assert (rank in ndslice) == (rank in positions)
        if rank in positions:
            assert ndslice.index(rank) == positions[rank]
        else:
            with pytest.raises(ValueError, match=f"rank {rank} is not in"):
                ndslice.index(rank)


@untimed
@given(sizes_lists, st.data())
def test_a_point_has_the_coordinates_that_numpy_gives_its_rank(sizes, data):
    extent = Extent(labelled(sizes), sizes)
    rank = data.draw(st.integers(0, extent.nelements - 1))
    assert tuple(Point(rank, extent).values()) == np.unravel_index(rank, sizes)


@untimed
@given(views())
def test_a_view_holds_the_ranks_of_the_same_numpy_view(view):
    shape, array = view
    ranks = array.ravel().tolist()
    assert (shape.extent.sizes, len(shape), shape.ranks()) == ([*array.shape], array.size, ranks)
    assert [shape.ndslice[i] for i in range(-len(ranks), len(ranks))] == ranks * 2
    for outside in (len(ranks), -len(ranks) - 1):
        with pytest.raises(IndexError):
            shape.ndslice[outside]


@untimed
@given(views())
def test_a_view_finds_its_ranks_and_no_others(view):
    shape, array = view
    assert_finds_exactly(shape.ndslice, array.ravel().tolist())
    for coordinates, rank in np.ndenumerate(array):
        assert tuple(shape.point_of(rank).values()) == coordinates


@untimed
@given(sizes_lists, st.data())
def test_a_slice_may_order_its_strides_freely(sizes, data):
    array = numbered(sizes).transpose(data.draw(st.permutations(range(len(sizes)))))
    strides = [stride // array.itemsize for stride in array.strides]
    ndslice = Slice(offset=5, sizes=array.shape, strides=strides)
    ranks = (array.ravel() + 5).tolist()
    assert list(ndslice) == [ndslice[i] for i in range(len(ndslice))] == ranks
    assert_finds_exactly(ndslice, ranks)


@untimed
@given(views())
def test_flatten_succeeds_exactly_when_the_ranks_are_evenly_spaced(view):
    shape, array = view
    if evenly_spaced(array):
        assert shape.flatten("all").ranks() == array.ravel().tolist()
    else:
        with pytest.raises(ValueError, match="skips ranks"):
            shape.flatten("all")


@untimed
@given(views())
def test_pickled_copies_are_equal_and_hash_alike(view):
    shape, _ = view
    point = shape.point_of(shape.ndslice[-1])
    for original in (shape, shape.ndslice, shape.extent, point, ValueMesh(shape, shape.ranks())):
        copy = pickle.loads(pickle.dumps(original))
        assert (copy, hash(copy)) == (original, hash(original))


@untimed
@given(views(), st.data())
def test_a_value_mesh_on_any_view_slices_like_an_array(view, data):
    shape, array = view
    chosen, index = draw_selection(data.draw, shape.extent)
    mesh, expected = ValueMesh(shape, shape.ranks()).slice(**chosen), array[index]
    assert mesh.values() == expected.ravel().tolist()
    assert [point.rank for point, _ in mesh] == list(range(expected.size))
    for point, value in mesh.items():
        assert value == mesh.item(**point) == expected[tuple(point.values())]
    assert list(pickle.loads(pickle.dumps(mesh))) == list(mesh)


def test_reshaping_never_enumerates_the_ranks():
    huge = Shape.from_sizes({"hosts": 10**9, "gpus": 10**9})
    view = huge.flatten("all").split(all=("a", "b"), b=10).select(a=slice(1, None, 2), b=7)
    last = 10**18 - 3
    assert (len(view), view.ndslice[-1]) == (10**17 // 2, last)
    assert view.rename(a="c").point_of(last) == {"c": len(view) - 1}
    assert last - 10 not in view.ndslice
    assert list(itertools.islice(view.ndslice, 2)) == [17, 37]
    assert ValueMesh(huge, range(10**18)).slice(gpus=4).item(hosts=3) == 3 * 10**9 + 4


def test_equality_sees_order_labels_and_ranks():
    turned = Extent(["gpus", "hosts"], [8, 2])
    assert GRID.extent == {"gpus": 8, "hosts": 2}
    assert GRID.extent != turned
    assert Point(0, GRID.extent) != Point(0, turned)
    assert Point(0, turned) != Point(1, turned)
    assert GRID.rename(gpus="tp") != GRID
    assert GRID.select(hosts=0) != GRID.select(hosts=1)
    assert ValueMesh(GRID, range(16)) != ValueMesh(GRID, range(1, 17))


def test_changing_a_returned_list_changes_no_shape():
    shape = Shape.from_sizes({"hosts": 2, "gpus": 8})
    for exposed in (shape.labels, shape.extent.sizes, shape.ndslice.sizes, shape.ndslice.strides):
        exposed.clear()
    assert shape == GRID


def test_text_forms():
    point = GRID.point_of(3)
    assert (str(GRID.extent), str(point)) == ("{hosts: 2, gpus: 8}", "hosts=0, gpus=3")
    assert repr(GRID.extent) == "Extent(['hosts', 'gpus'], [2, 8])"
    assert repr(point) == "Point(rank=3, hosts=0/2, gpus=3/8)"
    assert repr(GRID.select(gpus=3)) == "Shape(['hosts'], Slice(offset=3, sizes=[2], strides=[8]))"
    assert repr(ValueMesh(GRID.select(gpus=3), "ab")) == "ValueMesh({hosts: 2}, ['a', 'b'])"


def test_a_shape_without_dimensions_holds_one_rank():
    assert Shape.unity() == Shape.from_sizes({})
    assert Shape.single(11) == GRID.select(hosts=1, gpus=3)
    assert Shape.single(11).point_of(11) == Point(0, Extent([], []))


def test_labels_can_be_swapped_reused_or_called_self():
    assert GRID.rename(hosts="gpus", gpus="hosts").labels == ["gpus", "hosts"]
    assert GRID.split(gpus=("tp", "gpus"), tp=2).extent == {"hosts": 2, "tp": 2, "gpus": 4}
    mesh = ValueMesh(Shape.from_sizes({"self": 4}), "abcd")
    assert mesh.item(self=1) == mesh.slice(self=1).item() == mesh.rename(self="n").item(n=1) == "b"
    assert mesh.split(self=("x", "y"), y=2).item(x=1, y=0) == "c"


def test_numpy_integers_serve_as_sizes_and_coordinates():
    shape = Shape.from_sizes({"n": np.int64(4)}).select(n=np.int32(3))
    assert repr(shape) == "Shape([], Slice(offset=3, sizes=[], strides=[]))"


def test_a_mesh_reports_its_sizes():
    mesh = ValueMesh(GRID, range(16))
    assert (mesh.sizes, mesh.extent) == ({"hosts": 2, "gpus": 8}, GRID.extent)
    assert (len(mesh), mesh.size(), mesh.size(["gpus", "hosts"])) == (16, 16, 16)
    assert (mesh.size("gpus"), mesh.size([])) == (8, 1)


def test_results_from_a_view_with_gaps_can_be_flattened():
    mesh = ValueMesh(GRID.select(gpus=slice(2)), "abcd")
    assert mesh.flatten("n").item(n=2) == "c"


def test_a_pickled_slice_leaves_the_other_values_behind():
    mesh = ValueMesh(Shape.from_sizes({"n": 2}), ["wanted", "unrelated"])
    data = pickle.dumps(mesh.slice(n=0))
    assert b"unrelated" not in data
    assert pickle.loads(data).item() == "wanted"


VALUES = ValueMesh(GRID, range(16))
REFUSALS = [
    (lambda: Extent(["a"], [1, 2]), ValueError, "do not match"),
    (lambda: Extent(["a", "a"], [1, 2]), ValueError, "'a' occurs twice"),
    (lambda: Point(16, GRID.extent), ValueError, "rank 16 is out of range"),
    (lambda: Point(-1, GRID.extent), ValueError, "rank -1 is out of range"),
    (lambda: Point(0, GRID.extent)["tp"], KeyError, "no dimension 'tp'"),
    (lambda: Slice(offset=0, sizes=[2], strides=[]), ValueError, "one stride for each size"),
    (lambda: Slice(offset=-1, sizes=[], strides=[]), ValueError, "offset of 0 or more"),
    (lambda: Slice(offset=0, sizes=[2], strides=[0]), ValueError, "positive sizes and strides"),
    (lambda: Slice(offset=0, sizes=[2, 3], strides=[2, 1]), ValueError, "overlap"),
    (lambda: Shape.from_sizes(8), TypeError, "must be a mapping"),
    (lambda: Shape.from_sizes({0: 8}), TypeError, "label must be a string, not 0"),
    (lambda: Shape.from_sizes({"n": 0}), ValueError, "'n' must be at least 1, not 0"),
    (lambda: Shape.from_sizes({"n": 2.0}), TypeError, "'n' must be an integer, not 2.0"),
    (lambda: Shape.from_sizes({"n": True}), TypeError, "'n' must be an integer, not True"),
    (lambda: GRID.select(tp=0), TypeError, "no dimension 'tp'"),
    (lambda: GRID.select(gpus=8), IndexError, "gpus=8 is out of range for {hosts: 2, gpus: 8}"),
    (lambda: GRID.select(gpus=-1), IndexError, "gpus=-1 is out of range"),
    (lambda: GRID.select(gpus=[0, 1]), TypeError, "'gpus' must be an integer"),
    (lambda: GRID.select(gpus=slice(8, 9)), ValueError, "selects nothing"),
    (lambda: GRID.select(gpus=slice(None, None, -1)), ValueError, "runs backwards"),
    (lambda: GRID.split(tp=("a", "b"), a=2), ValueError, "no dimension 'tp'"),
    (lambda: GRID.split(gpus="ab", a=2), TypeError, "must be a tuple of labels"),
    (lambda: GRID.split(gpus=("a", "b")), ValueError, "all but one of ['a', 'b']"),
    (lambda: GRID.split(gpus=("a", "b"), a=3), ValueError, "with sizes {'a': 3}"),
    (lambda: GRID.split(gpus=("a", "b"), a=2, b=2), ValueError, "cannot split 'gpus', of size 8"),
    (lambda: GRID.split(gpus=("a", "b"), a=0), ValueError, "'a' must be at least 1"),
    (lambda: GRID.split(gpus=("a", "b"), a=2, c=1), ValueError, "['c'], which no split creates"),
    (lambda: GRID.split(gpus=("a", "hosts"), a=2), ValueError, "'hosts' occurs twice"),
    (lambda: GRID.rename(tp="dp"), ValueError, "no dimension 'tp'"),
    (lambda: GRID.rename(gpus="hosts"), ValueError, "'hosts' occurs twice"),
    (lambda: ValueMesh(GRID, [0]), ValueError, "needs 16 values, not 1"),
    (lambda: VALUES.size("tp"), KeyError, "no dimension 'tp'"),
    (lambda: VALUES.item(hosts=0), KeyError, "one coordinate for each dimension"),
    (lambda: VALUES.item(hosts=0, gpus=0, tp=0), KeyError, "one coordinate for each dimension"),
    (lambda: VALUES.item(hosts=2, gpus=0), IndexError, "hosts=2 is out of range"),
    (lambda: VALUES.item(hosts=0, gpus=slice(2)), TypeError, "item() takes integers"),
]


@pytest.mark.parametrize(("mistake", "error", "cause"), REFUSALS, ids=[r[2] for r in REFUSALS])
def test_a_mistake_is_refused_with_its_cause(mistake, error, cause):
    with pytest.raises(error) as raised:
        mistake()
    assert cause in raised.value.args[0]
