"""The public names are frozen: their signatures are pinned, and each has an example that runs."""

import dataclasses
import doctest
import inspect
import re
import sys
import tomllib
from pathlib import Path

import numpy as np
import pytest
from support import NUMPY_2

import headrace as hr

pytest.importorskip("torch", reason="hr.DataLoader is one of the names")
pytestmark = pytest.mark.framework

ROOT = Path(__file__).parent.parent

# A change here breaks users' code. Only add: a name, or a keyword-only option with a default.
PINNED = """
class DataError, a kind of HeadraceError
class DataLoader(dataset, batch_size=1, shuffle=None, sampler=None, batch_sampler=None,
    num_workers=0, collate_fn=None, pin_memory=False, drop_last=False, timeout=0,
    worker_init_fn=None, multiprocessing_context=None, generator=None, *, prefetch_factor=None,
    persistent_workers=False, pin_memory_device='', in_order=True, snapshot_every_n_steps=1)
DataLoader.__iter__
DataLoader.epoch
DataLoader.load_state_dict(state_dict)
DataLoader.state_dict()
DataLoader.stats()
class Dataset
Dataset.__iter__
Dataset.batch(n, *, drop_remainder=False, pad=None, mask=None, collate=None, seed=None)
Dataset.bucket(length, boundaries, batch_sizes=None, *, tokens=None, pad=0, pad_to='longest',
    drop_remainder=False, mask=None, seed=None)
Dataset.cache(path=None)
Dataset.enumerate()
Dataset.epoch(k)
Dataset.filter(fn, *, batched=False, indexed=False, seed=None)
Dataset.flat_map(fn, *, seed=None)
Dataset.interleave(fn, cycle=None, run=1, *, seed=None)
Dataset.map(fn, *, batched=False, concurrency=1, retries=0, retry_on=None, rate=None, timeout=None,
    seed=None)
Dataset.pack(length, *, split=False, pad=0)
Dataset.prefetch(size=None, *, memory=None, workers=None, mode='process', ordered=True, to=None,
    timeout=None)
Dataset.random_map(fn, seed=0)
Dataset.repeat(epochs=None)
Dataset.sample(n=None, *, weights=None, balance=None, replace=True, seed=0)
Dataset.shard(index=None, count=None, *, remainder=None, by='elements')
Dataset.shuffle(seed=0, *, buffer=None)
Dataset.skip(n)
Dataset.skip_errors(limit, types=Exception)
Dataset.split(fractions, seed=0, *, key=None, shuffle=True, allow_overlap=False)
Dataset.take(n)
Dataset.take_while(fn, *, seed=None)
Dataset.transform(fn, *, seed=None)
Dataset.unbatch()
Dataset.window(size, shift=None, stride=1, drop_remainder=False, *, key=None, contiguous=False,
    seed=None)
class Episode(columns, meta=None)
Episode.__contains__
Episode.__getitem__
Episode.__iter__
Episode.__len__
Episode.at(indices, paths, *, within=None)
Episode.keep(paths)
Episode.meta
Episode.nbytes
Episode.paths
Episode.replace(columns, *, meta=None)
Episode.resize(size, *, fit='stretch', paths=None, method=None)
Episode.show(path=None)
class Feature(dtype, shape=(), default=...)
Feature.default
Feature.dtype
Feature.shape
class HeadraceError, a kind of Exception
class Indexed, a kind of Dataset
Indexed.__getitem__
Indexed.__len__
class Loader
Loader.__enter__
Loader.__exit__
Loader.__iter__
Loader.__len__
Loader.batch_sampler
Loader.close()
Loader.epoch
Loader.fill()
Loader.load_state_dict(state, /)
Loader.report(path)
Loader.sampler
Loader.set_epoch(k)
Loader.state_dict()
Loader.stats()
Loader.trace(path)
class PipelineError, a kind of HeadraceError
class Replay(capacity, *, priority=None, seed=0)
Replay.__len__
Replay.add(steps, *, stream=0)
Replay.episodes()
Replay.load(dir)
Replay.sample(n, offsets)
Replay.save(dir)
Replay.steps(offsets, *, minimum=1)
Replay.update(ids, priorities)
class Shared(value)
Shared.get()
Shared.set(value)
Shared.version
class StateError, a kind of HeadraceError
class Statistics, a kind of Mapping
Statistics.__getitem__
Statistics.__iter__
Statistics.__len__
Statistics.denormalize(element, *, method='standard', skip=None)
Statistics.load(path)
Statistics.normalize(element, *, method='standard', clip=None, skip=None)
Statistics.save(path)
class TrainerMixin
TrainerMixin.evaluation_loop(dataloader, *others, **options)
TrainerMixin.get_eval_dataloader(eval_dataset=None)
TrainerMixin.get_resumed_dataloader(dataloader, num_batches)
TrainerMixin.get_test_dataloader(test_dataset)
TrainerMixin.get_train_dataloader()
class WorkerDied, a kind of HeadraceError
actors(fn, count, *, policy=None, lag=None, seed=0)
anchors(episodes, *, where=None, seed=None)
array_record(paths, *, storage_options=None, local_cache=None, local_cache_size='100GB')
arrays(tree)
as_tf_dataset(loader, *, signature=None)
concat(datasets)
csv(paths, *, columns=None, types=None, fill=None, names=None, skip=None, delimiter=None,
    quoted=True, decimal=None, thousands=None, encoding='utf-8', storage_options=None,
    local_cache=None, local_cache_size='100GB')
decode_image(data, *, channels=None, dtype=numpy.uint8, box=None, size=None, fit='stretch',
    method=None, upright=False, palette=None)
ext
files(paths, *, storage_options=None)
frames(files, *, channels=None, dtype=None, palette=None)
generate(fn, *, seed=None)
hdf5_episodes(paths, *, split=None, max_steps=None, groups=None, ends=None, final_step=False,
    bgr=None, storage_options=None, local_cache=None, local_cache_size='100GB')
image_size(data, *, upright=False)
jsonl(paths, *, floats=(), encoding='utf-8', storage_options=None, local_cache=None,
    local_cache_size='100GB')
lerobot(dir, *, episodes=None, split=None, frames='auto', tolerance=None, storage_options=None,
    local_cache=None, local_cache_size='100GB')
mix(datasets, weights=None, *, stop=None, seed=0)
parquet(paths, columns=None, *, fill=None, storage_options=None, local_cache=None,
    local_cache_size='100GB')
per_worker(factory)
random_box(size, rng, *, area=(0.08, 1), ratio=(0.75, 1.3333333333333333))
range(start, stop=None, step=1, /)
resize(images, size, *, fit='stretch', box=None, method=None)
rlds(dir, split='train', *, storage_options=None, local_cache=None, local_cache_size='100GB')
series(rows, *, by=None, time=None, gap=None, memory='512MB')
source(obj, *, seed=None)
statistics(dataset, paths, *, skip_nan=False, workers=None)
steps(episodes, offsets=None, *, where=None, complete=False, seams=True, limit=None, seed=None)
stitch(episodes)
text(paths, *, encoding='utf-8', storage_options=None, local_cache=None, local_cache_size='100GB')
tfds(dir, split='train', *, decode=True, storage_options=None, local_cache=None,
    local_cache_size='100GB')
tfrecord(paths, features=None, *, raw=False, storage_options=None, local_cache=None,
    local_cache_size='100GB')
webdataset(paths, *, decode=True, storage_options=None, local_cache=None, local_cache_size='100GB')
write_lerobot(episodes, dir, *, fps=None, video=None, workers=None)
write_rlds(episodes, dir, *, split='train', shards=None, jpeg_quality=None, workers=None)
write_tfrecord(dataset, path, *, shards=1, workers=0)
zarr_episodes(paths, *, split=None, max_steps=None, groups=None, ends=None, final_step=False,
    bgr=None, fill_missing=False, storage_options=None, local_cache=None, local_cache_size='100GB')
zip(datasets, *, strict=True)
ext.check(dataset, *, limit=1000)
ext.index_files(paths, index, read, *, opener=None, storage_options=None, local_cache=None,
    local_cache_size='100GB')
ext.scan(dataset, step, state, *, finish=None, seed=None)
ext.stream_files(paths, read, *, storage_options=None, local_cache=None, local_cache_size='100GB')
class Stats
Stats.advice
Stats.as_dict()
Stats.bottleneck
Stats.buffer_state
Stats.buffered_bytes
Stats.buffered_elements
Stats.depth
Stats.lag
Stats.memory_limit
Stats.size_limit
Stats.skipped
Stats.skipped_errors
Stats.slow_side
Stats.stages
Stats.taken_elements
Stats.verdict
Stats.wait_seconds
Stats.wait_share
Stats.worker_pids
Stats.workers
class StageStats
StageStats.elements_in
StageStats.elements_out
StageStats.name
StageStats.seconds
StageStats.share
class FieldStatistics
FieldStatistics.count
FieldStatistics.denormalize(values, *, method='standard', skip=None)
FieldStatistics.max
FieldStatistics.mean
FieldStatistics.min
FieldStatistics.normalize(values, *, method='standard', clip=None, skip=None)
FieldStatistics.quantile(q)
FieldStatistics.rank_error
FieldStatistics.std
"""

# Users get these from calls, so their members are public but their names are not exported.
STATS = hr.range(1).prefetch(workers=0).stats()
FIELD = hr.statistics([{"x": 1.0}], ["x"], workers=0)["x"]
RECORDS = {type(each).__name__: type(each) for each in (STATS, STATS.stages[0], FIELD)}
MADE_BY_USERS = (hr.DataLoader, hr.Episode, hr.Feature, hr.Replay, hr.Shared)
PROTOCOLS = ("__iter__", "__len__", "__getitem__", "__contains__", "__enter__", "__exit__")

# Lightning and Trainer call these; users do not.
HOOKS = ("Loader.batch_sampler", "Loader.sampler", "TrainerMixin.")


def own_members(cls):
    """The public ones, without those of Python's own base classes or of a public base class."""
    found = {}
    if dataclasses.is_dataclass(cls):
        found = {field.name: field for field in dataclasses.fields(cls)}
    for base in cls.__mro__:
        if base is cls or (
            base.__module__.startswith("headrace") and base.__name__ not in hr.__all__
        ):
            found = vars(base) | found
    return {
        name: getattr(member, "__func__", member)
        for name, member in sorted(found.items())
        if not name.startswith("_") or name in PROTOCOLS
    }


def public_objects():
    objects, names = {}, sorted([*hr.__all__, "DataLoader"])
    of_ext = {f"ext.{name}": getattr(hr.ext, name) for name in hr.ext.__all__}
    for name, value in ({name: getattr(hr, name) for name in names} | of_ext | RECORDS).items():
        objects[name] = value
        if inspect.isclass(value):
            objects |= {f"{name}.{key}": member for key, member in own_members(value).items()}
    return objects


def arguments(function):
    parameters = inspect.signature(function).parameters.values()
    bare = [p.replace(annotation=p.empty) for p in parameters if p.name not in ("self", "cls")]
    text = str(inspect.Signature(bare))
    return text.replace("Ellipsis", "...").replace("<class '", "").replace("'>", "")


def described(name, value):
    if inspect.isclass(value):
        bases = [base.__name__ for base in value.__bases__ if base.__name__ in NAMED_BASES]
        call = arguments(value) if value in MADE_BY_USERS else ""
        return f"class {name}{call}" + "".join(f", a kind of {base}" for base in bases)
    return name + arguments(value) if inspect.isfunction(value) and "__" not in name else name


def needs_an_example(name, value):
    has_a_docstring = callable(value) or isinstance(value, property)
    return has_a_docstring and "__" not in name and not name.startswith(HOOKS)


NAMED_BASES = {*hr.__all__, "Exception", "Mapping"}
PUBLIC = public_objects()


def test_names_and_signatures_are_as_pinned():
    pinned = PINNED.replace("\n    ", " ").strip().splitlines()
    assert [described(name, value) for name, value in PUBLIC.items()] == pinned


def test_the_api_reference_has_every_name():
    pages = "".join(page.read_text() for page in (ROOT / "docs/api").glob("*.md"))
    names = {*hr.__all__, "DataLoader", *(f"ext.{name}" for name in hr.ext.__all__)} - {"ext"}
    names |= {f"{each.__module__}.{name}".partition(".")[2] for name, each in RECORDS.items()}
    assert sorted(re.findall(r"^::: headrace\.(.+)", pages, re.M)) == sorted(names)


def test_the_package_shows_only_what_it_exports():
    assert {name for name in dir(hr) if not name.startswith("_")} == set(hr.__all__)


def test_instances_have_no_public_attributes_of_their_own():
    with hr.range(3).prefetch(mode="thread") as loader:
        assert list(loader) == [0, 1, 2]
    for instance in (loader, hr.Shared(0), hr.statistics([{"x": 1}], "x", workers=0)):
        assert [name for name in vars(instance) if not name.startswith("_")] == []


def write_robot(path):
    import robot_files

    robot_files.write_demo(path.parent, name=path.name)


def write_lerobot(path):
    import lerobot_files

    lerobot_files.write_dataset(path, "v3.0", [9, 7])


def write_words(path):
    from table_files import write_array_record

    write_array_record(path, [b"mill", b"race"])


def write_pets(path):
    from tar_files import tar_bytes
    from tfds_files import picture

    for number, pet in enumerate(["cat", "dog"]):
        members = [(f"{pet}.jpg", picture(number)), (f"{pet}.cls", b"%d" % number)]
        path.with_name(f"pets-{number:03}.tar").write_bytes(tar_bytes(members))


# An example finds those that it names in its folder.
GIVEN = {
    "demo_robot": write_robot,
    "demo_lerobot": write_lerobot,
    "words.array_record": write_words,
    "pets-{000..001}.tar": write_pets,
}


@pytest.mark.parametrize("name", [name for name in PUBLIC if needs_an_example(name, PUBLIC[name])])
def test_the_example_runs(name, tmp_path, monkeypatch):
    text = inspect.cleandoc(PUBLIC[name].__doc__ or "")
    names = {"hr": hr, "np": np, "__name__": "__main__"}
    example = doctest.DocTestParser().get_doctest(text, names, name, None, None)
    assert not text.startswith(">>>"), "Say what it does before the example."
    assert example.examples, f"Give {name} a docstring with an example."
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path, f"{ROOT}/examples", f"{ROOT}/tests/episodes"])
    for file, write in GIVEN.items():
        if file in text:
            write(tmp_path / file)
    for each in () if NUMPY_2 else example.examples:  # NumPy 1 shows a scalar without its type.
        each.want = re.sub(r"np\.\w+\(([^()]*)\)", r"\1", each.want)
    said = []
    result = doctest.DocTestRunner(verbose=False).run(example, out=said.append)
    assert not result.failed, "".join(said)


@pytest.mark.parametrize(
    ("slip", "says"),
    [
        (lambda: hr.Dataset([1, 2]), r"hr.Dataset was called with list. Write hr.source\(data\)"),
        (lambda: hr.Indexed(np.eye(2)), r"hr.Indexed was called with .*ndarray.*hr.arrays"),
        (lambda: hr.Loader(hr.range(9), batch_size=3), r"Write .*batch\(32\).prefetch\(\)"),
        (lambda: type("Photos", (hr.Dataset,), {}), r"write hr.source\(Photos\(...\)\)"),
    ],
)
def test_a_habit_from_torch_is_shown_the_right_call(slip, says):
    with pytest.raises(TypeError, match=says):
        slip()


def test_a_loader_prints_its_pipeline_and_epoch():
    with hr.range(4).batch(2).prefetch(workers=0) as loader:
        loader.set_epoch(3)
        assert repr(loader) == "<Loader range -> batch, epoch 3>"
    assert repr(loader) == "<Loader range -> batch, closed>"


def test_the_version_is_the_projects():
    project = tomllib.loads((Path(__file__).parent.parent / "pyproject.toml").read_text())
    assert hr.__version__ == project["project"]["version"]
