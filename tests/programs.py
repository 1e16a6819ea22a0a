"""Programs as people write them. Each asserts that a loader gives what its plain loop gives.

`same(dataset)` is defined before each, by whoever runs it, and checks one epoch. With `loader=` it
checks the next epoch of that loader. So the same programs run on processes and on Ray.
"""

import textwrap

PREAMBLE = """
def start(dataset, workers=2):
    return dataset.prefetch(workers=workers, memory="50MB", **OPTIONS)

def same(dataset, loader=None):
    got = list(iter(loader or start(dataset)))
    expected = list(iter(dataset))
    assert repr(got) == repr(expected), (got, expected)
    return got

def refusal(dataset):
    try:
        list(start(dataset))
    except hr.PipelineError as error:
        return str(error)
    raise AssertionError("it was not refused")
"""

OWN_MODULES = {
    "settings": """
        import argparse, dataclasses, threading

        size = 8
        names = []
        args = argparse.Namespace(crop=1, lock=threading.Lock())
        MISSING = object()

        @dataclasses.dataclass
        class Data:
            rate: int = 1

        class Config:
            depth = 1
            data = Data()

            class Inner:
                level = 1

        class Dotted:
            def __init__(self, values):
                self.values = values

            def __getattr__(self, name):
                return self.values[name]

        dotted = Dotted({"a": 1})

        def counter():
            count = 0
            def read():
                return count
            def bump():
                nonlocal count
                count += 1
            return read, bump

        read, bump = counter()
    """,
    "registry": """
        KINDS = {}

        def register(fn):
            assert fn.__name__ not in KINDS
            KINDS[fn.__name__] = fn
            return fn
    """,
    "steps": """
        import importlib
        import registry, settings
        from settings import MISSING, Config, args

        @registry.register
        def double(x):
            return 2 * x

        def helper(x):
            return x

        def plain(i, data=Config.data, absent=MISSING):
            with args.lock:
                found = settings.size, settings.names, args.crop, Config.depth, Config.Inner.level
            others = data.rate, absent is MISSING, settings.dotted.a, settings.read()
            return helper(i), found, others

        def registered(i):
            return [fn(i) for fn in registry.KINDS.values()]

        def by_name(i):
            module = importlib.import_module("la" + "te")
            return getattr(module, "le" + "vel"), module.Level.names[0]
    """,
    "late": """
        level = 0

        class Level:
            names = ["easy"]
    """,
    "main": """
        import functools
        import late, registry, settings, steps

        functions = steps.plain, steps.registered, steps.by_name
        data = hr.zip([hr.range(3).map(fn) for fn in functions])
        loader = start(data)
        original = steps.helper
        for epoch in range(1, 4):
            settings.size = settings.args.crop = settings.Config.depth = 10 * epoch
            settings.Config.Inner.level = settings.Config.data.rate = late.level = epoch
            settings.dotted.values["a"] = late.Level.names[0] = epoch
            settings.names.append(epoch)
            settings.bump()
            registry.KINDS[f"add {epoch}"] = lambda x, epoch=epoch: x + epoch
            patched = functools.wraps(original)(lambda x: -original(x))
            steps.helper = patched if epoch == 2 else original
            same(data, loader)
    """,
}

HANDLES_IN_MODULES = {
    "database": """
        import sqlite3, warnings

        warnings.simplefilter("ignore", ResourceWarning)  # from Python 3.13 on, as none is closed

        def connect(value):
            connection = sqlite3.connect(":memory:", check_same_thread=False)
            connection.execute(f"create table t as select {value}")
            return connection

        at_import, lazy, later, replaced, pool = connect(1), None, None, connect(2), {}

        def value_in(connection):
            return connection.execute("select * from t").fetchone()[0]

        def own(i):
            global lazy
            lazy = lazy or connect(3)
            if "main" not in pool:
                pool["main"] = connect(4)
            return value_in(at_import), value_in(lazy), value_in(pool["main"])

        def reconnect(value):
            global replaced
            replaced = connect(value)
    """,
    "main": """
        import database

        database.own(0)
        same(hr.range(2).map(database.own))
        database.later = database.connect(5)
        database.reconnect(6)
        said = refusal(hr.range(2).map(lambda i: database.value_in(database.later)))
        assert "database.later" in said and "per_worker" in said
        assert "database.replaced" in refusal(
            hr.range(2).map(lambda i: database.value_in(database.replaced))
        )
        lock = __import__("threading").Lock()
        said = refusal(hr.range(2).map(lambda i: lock.locked()))
        assert "variable lock" in said and "map(<lambda>)" in said
    """,
}

LIBRARIES = {
    "main": """
        import csv, decimal, socket, tempfile, warnings
        import fsspec.config, gymnasium as gym
        from absl import flags
        from PIL import Image, ImageFile, ImageOps

        flags.DEFINE_integer("scale", 1, "")
        FLAGS = flags.FLAGS
        FLAGS(["train", "--scale=10"])

        class Corridor(gym.Env):
            observation_space = action_space = gym.spaces.Discrete(9)

            def reset(self, *, seed=None, options=None):
                return FLAGS.scale % 9, {}

        def is_an_error(category):
            try:
                warnings.warn("mind", category)
            except category:
                return True
            return False

        def settings(_):
            return (
                ImageFile.LOAD_TRUNCATED_IMAGES,
                Image.MAX_IMAGE_PIXELS,
                ImageOps.flip(None),
                fsspec.config.conf,
                gym.make(f"Corridor{FLAGS.scale}-v0", disable_env_checker=True).reset(),
                np.geterr()["divide"],
                str(np.array([1 / 3])),
                csv.field_size_limit(),
                socket.getdefaulttimeout(),
                decimal.getcontext().prec,
                tempfile.gettempdir(),
                os.environ["DATA_ROOT"],
                is_an_error(Image.DecompressionBombWarning),
                is_an_error(UserWarning),
            )

        data = hr.range(2).map(settings)
        loader = start(data)
        warnings.simplefilter("ignore")
        for epoch in (1, 2):
            FLAGS.scale += 1
            gym.register(f"Corridor{FLAGS.scale}-v0", Corridor)
            ImageFile.LOAD_TRUNCATED_IMAGES = epoch == 1
            Image.MAX_IMAGE_PIXELS = None if epoch == 1 else 5
            ImageOps.flip = lambda image: epoch
            fsspec.config.conf["s3"] = {"anon": epoch}
            np.seterr(divide=["raise", "ignore"][epoch - 1])
            np.set_printoptions(precision=epoch)
            csv.field_size_limit(1000 * epoch)
            socket.setdefaulttimeout(600 * epoch)
            decimal.getcontext().prec = 10 * epoch
            tempfile.tempdir = tempfile.mkdtemp(dir=os.getcwd())
            os.environ["DATA_ROOT"] = str(epoch)
            warnings.filterwarnings(["error", "ignore"][epoch - 1], category=RuntimeWarning)
            warnings.filterwarnings("error", category=Image.DecompressionBombWarning)
            same(data, loader)
    """,
}

AN_IMPORT_THAT_REGISTERS = {
    "pictures": """
        from PIL import Image

        Image.Image.marked = True
    """,
    "main": """
        import pictures
        from PIL import Image

        assert same(hr.range(1).map(lambda _: hasattr(Image.new("L", (1, 1)), "marked"))) == [True]
    """,
}

CHANGES_BETWEEN_EPOCHS = {
    "main": """
        import dataclasses, functools, pathlib

        @dataclasses.dataclass
        class Sample:
            label: int

        class Data:
            scale = 1

            def __init__(self):
                self.epoch, self.order, self.seen = 0, None, {}

            def set_epoch(self, epoch):
                self.epoch, self.order = epoch, None
                self.seen.clear()

            def __len__(self):
                return len(replay)

            def __getitem__(self, i):
                self.order = self.order or [self.epoch + j for j in range(len(self))]
                return self.scale * self.seen.setdefault(i, self.order[i])

        @functools.cache
        def table():
            return [offset] * 3

        dataset, replay, offset = Data(), [0, 1], 0
        small, large, fortran = np.zeros(3), np.zeros(50_000), np.zeros((300, 200), order="F")
        paths = [f"{i}.jpg" for i in range(60_000)]
        rows = [{"boxes": [i], "path": pathlib.Path("a")} for i in range(2000)]
        samples = [Sample(i) for i in range(2000)]
        vocabulary = {str(i): i for i in range(5000)}

        def look(i):
            arrays = small[1], large[25_001], fortran[7, 9]
            return offset, table(), arrays, paths[31], rows[5], samples[7], vocabulary["9"]

        sources = [hr.source(each).take(9) for each in (dataset, replay, paths, rows, samples)]
        data = hr.concat([*sources, hr.arrays(large)[25_001:25_002], hr.range(2).map(look)])
        loader = start(data)
        for epoch in range(8):  # more than there may be files of blobs
            dataset.set_epoch(epoch)
            Data.scale = offset = small[1] = large[25_001] = fortran[7, 9] = epoch
            table.cache_clear()
            replay.append(np.full(20_000, epoch)[:1])
            paths[31] = paths[3] = f"{epoch}.png"
            rows[5]["boxes"].append(epoch)
            samples[7].label = vocabulary["9"] = -epoch
            assert len(loader) == len(same(data, loader))
    """,
}

OPEN_FILES = {
    "main": """
        import h5py, warnings

        warnings.simplefilter("ignore", ResourceWarning)
        with open("lines", "wb") as file:
            file.write("é,1\\r\\nß,2\\r\\n".encode())
        files = [
            open("lines", encoding="utf-8"),
            open("lines", encoding="latin-1", newline=""),
            open("lines", encoding="utf-8", newline="\\r"),
            open("lines", "rb"),
            open("lines", "rb", buffering=0),
        ]
        np.save("table.npy", np.ones((9000, 8)))
        mapped = np.load("table.npy", mmap_mode="r")
        with h5py.File("a.h5", "w") as file:
            file["group/x"] = np.arange(6)
        stored, growing = h5py.File("a.h5"), h5py.File("b.h5", "w")
        group, column = stored["group"], growing.create_dataset("x", data=np.arange(3))

        def read(i):
            lines = [(file.seek(6 * i), file.readline()) for file in files]
            return lines, float(mapped[i, 0]), stored["group/x"][i], group["x"][i], column[i]

        data = hr.range(2).map(read)
        loader = start(data)
        same(data, loader)
        for name, write in (("lines", open), ("table.npy", lambda *a: np.save(a[0], mapped * 2))):
            os.remove(name)
            write(name, "w")
        column[1] = 50
        same(data, loader)
        same(data)
        log = open("log", "w")
        assert "overwrite" in refusal(hr.range(2).map(lambda i: log.write("x")))
    """,
}

LOGGING = {
    "noisy": """
        import logging

        logging.basicConfig(filename="of the import.log")
        log = logging.getLogger("data")

        def work(i):
            log.debug("quiet")
            log.info("read %s", i, extra={"shard": {"number": i}, "odd": object()})
            try:
                1 / i
            except ZeroDivisionError:
                log.exception("failed")
            return i
    """,
    "main": """
        import logging

        class Keep(logging.Handler):
            def emit(self, record):
                kept.append((self.format(record), getattr(record, "shard", None)))

        kept = []
        logging.basicConfig(handlers=[Keep()], level=logging.INFO, format="%(name)s %(message)s")
        import noisy

        rows = hr.range(2).map(noisy.work).filter(lambda _: True)
        loader = start(rows.batch(2, collate=noisy.log.info))
        list(loader)
        texts = sorted(text for text, _ in kept if text.startswith("data"))
        assert texts[0] == "data [0, 1]" and texts[2:] == ["data read 0", "data read 1"], texts
        assert texts[1].startswith("data failed") and "ZeroDivisionError" in texts[1]
        assert ("data read 1", {"number": 1}) in kept
        kept.clear()
        noisy.log.setLevel(logging.DEBUG)
        list(loader)
        assert kept.count(("data quiet", None)) == 2
    """,
}

KEPT_GENERATORS = {
    "augment": """
        import random
        import numpy as np

        random.seed(0)
        np.random.seed(0)
        rng = np.random.default_rng(0)

        def draws():
            return random.random(), np.random.rand(), rng.random()
    """,
    "main": """
        import random
        from random import random as bare

        class Jitter:
            def __init__(self):
                self.epoch, self.rngs = 0, [random.Random(0), np.random.RandomState(0)]
                self.parent = np.random.default_rng(0)

            def __call__(self, i):
                import augment

                time.sleep(0.002)
                spawned = self.parent.spawn(1)[0].random()
                return *augment.draws(), *(rng.random() for rng in self.rngs), spawned, bare()

        import augment
        jitter, drawn = Jitter(), []
        for _ in range(2):
            loader = start(hr.range(40).map(jitter))
            for epoch in range(2):
                jitter.epoch += 1
                drawn += loader
        for column in zip(*drawn):
            assert len(set(column)) == 160
    """,
}

HIDDEN_STATE = {
    "project": """
        import contextvars, dataclasses, functools, pathlib, weakref

        @dataclasses.dataclass
        class Settings:
            scale: int = 1

        @functools.lru_cache
        def get_settings():
            return Settings()

        @functools.cache
        def get_config(name):
            return {"name": name}

        @functools.cache
        def labels(number):
            return pathlib.Path("labels").read_text()

        @functools.singledispatch
        def encode(value):
            return "anything"

        class Transform:
            pass

        level = contextvars.ContextVar("level", default=0)
        live = weakref.WeakValueDictionary()
    """,
    "main": """
        import copy, mimetypes, pathlib
        import gymnasium as gym
        import project

        class Flip(project.Transform):
            pass

        class Maze(gym.Env, gym.utils.EzPickle):
            def __init__(self, size=0):
                gym.utils.EzPickle.__init__(self, size)
                self.size = size

        maze, classes = Maze(), {f"class {i}" for i in range(20)}
        frozen = frozenset(classes)

        def look(i):
            return (
                project.get_settings().scale,
                project.get_config("train"),
                project.encode(i),
                [each.__name__ for each in project.Transform.__subclasses__()],
                project.level.get(),
                list(project.live),
                mimetypes.guess_type("a.foo"),
                maze.size,
                list(classes),
                [*frozen],
                type(copy.copy(classes)),
            )

        data, named = hr.range(2).map(look), hr.range(1).map(project.labels)
        loader, names, kept = start(data), start(named, workers=1), []
        for epoch in range(1, 4):
            if epoch == 3:
                project.get_settings.cache_clear()
            else:
                project.get_settings().scale = project.get_config("train")["rate"] = 10 * epoch
            project.encode.register(int, lambda value, epoch=epoch: epoch)
            project.level.set(epoch)
            kept.append(project.live.setdefault(epoch, project.Transform()))
            mimetypes.add_type(f"image/foo{epoch}", ".foo")
            maze.size = epoch
            same(data, loader)
            pathlib.Path("labels").write_text(str(epoch))
            project.labels.cache_clear()
            assert list(names) == [str(epoch)]
        hashes = hr.range(9).map(str).map(hash)
        assert list(start(hashes)) == list(start(hashes))
    """,
}

OBJECTS_WITH_HANDLES = {
    "main": """
        import argparse, sqlite3, warnings, zipfile

        warnings.simplefilter("ignore", ResourceWarning)
        with zipfile.ZipFile("a.zip", "w") as archive:
            archive.writestr("0", "zero")

        class Lazy:
            def __init__(self):
                self.archive = None

            def __call__(self, i):
                if self.archive is None:
                    self.archive = zipfile.ZipFile("a.zip")
                if not hasattr(self, "database"):
                    self.database = sqlite3.connect(":memory:", check_same_thread=False)
                return self.archive.read("0"), self.database.execute("select 1").fetchone()

        class Trainer:
            def __init__(self):
                self.scale, self.lazy = 1, Lazy()
                self.data = hr.range(2).map(self.prepare)
                self.loader = start(self.data)

            def prepare(self, i):
                return self.scale * args.size, self.lazy(i)

            def fit(self):
                for self.scale in range(3):
                    same(self.data, self.loader)
                    self.log = args.log = open("log", "w")

        class Eager:
            def __init__(self):
                self.archive = zipfile.ZipFile("a.zip")

            def __call__(self, i):
                return self.archive.read("0")

            def close(self):
                if self.archive:
                    self.archive = None

        args = argparse.Namespace(size=2)
        trainer = Trainer()
        trainer.fit()
        assert "Eager.archive, which is a ZipFile" in refusal(hr.range(2).map(Eager()))
        said = refusal(hr.range(2).map(lambda i: getattr(trainer, "LOG".lower()).write("x")))
        assert "Trainer.log" in said, said
    """,
}

THE_TRAINERS_FILES = {
    "logbook": """
        import pathlib

        metrics = open("metrics.csv", "w")
        pathlib.Path("notes").write_text("start")

        class Data:
            def __len__(self):
                return 2

            def __getitem__(self, i):
                return 2 * i
    """,
    "main": """
        import pathlib, shutil, tempfile
        import logbook

        class Scratch:
            def __init__(self):
                self.epoch, self.folder = 0, tempfile.mkdtemp(dir=os.getcwd())

            def __call__(self, i):
                return self.epoch + offset, os.path.exists(self.folder)

            def __del__(self, remove=shutil.rmtree):
                remove(self.folder)

        print("epoch,loss", file=logbook.metrics, flush=True)
        pathlib.Path("notes").write_text("later")
        source = pathlib.Path(logbook.__file__)
        source.write_text(source.read_text().replace("2 * i", "1000 * i"))
        scratch = Scratch()
        data = hr.zip([hr.source(logbook.Data()), hr.range(2).map(scratch)])
        loader = start(data)
        for offset in range(3):
            scratch.epoch = Scratch.version = offset
            assert same(data, loader)[1] == (2, (2 * offset, True))
        assert pathlib.Path("metrics.csv").read_text() == "epoch,loss\\n"
        assert pathlib.Path("notes").read_text() == "later"
        assert "logbook.metrics" in refusal(hr.range(1).map(lambda _: logbook.metrics.write("x")))
        logbook.metrics.close()
    """,
}

PATCHES = {
    "project": """
        import enum, threading

        class Level(enum.Enum):
            EASY = 1

        Level.EASY.steps = Level.count = 0
        context, table = threading.local(), [0.0] * 20_000
        context.mode = "none"

        def scaled(x, by=1, *, plus=0):
            return x * by + plus

        def session():
            if not hasattr(context, "session"):
                context.session = [os.getpid()]
            return context.session == [os.getpid()]

        import os
    """,
    "setup": """
        import builtins, http.client, json
        from PIL import Image, PngImagePlugin
        from fsspec import AbstractFileSystem
        import project

        def apply(n):
            builtins.VERBOSE = http.client._MAXHEADERS = AbstractFileSystem.blocksize = n
            Image.Image.getbands = lambda self: n
            json.JSONEncoder.default = lambda self, value: n
            PngImagePlugin._OUTMODES["made up"] = n
            project.scaled.__defaults__ = (n,)
            project.scaled.__kwdefaults__["plus"] = n
            for level in project.Level:
                level.steps = project.Level.count = n
            project.context.mode, project.context.stack = n, [n]
    """,
    "main": """
        import enum, http.client, importlib, json
        import fsspec, project, setup
        from PIL import Image, PngImagePlugin

        class Planet(enum.Enum):
            EARTH = 6, 9.8

            def __init__(self, mass, pull):
                self.pull = pull

        def look(i):
            return (
                VERBOSE,
                http.client._MAXHEADERS,
                fsspec.AbstractFileSystem.blocksize,
                Image.new("L", (1, 1)).getbands(),
                json.JSONEncoder().encode({i}),
                PngImagePlugin._OUTMODES["made up"],
                project.scaled(3),
                (project.Level.EASY.steps, project.Level.count, Planet.EARTH.pull),
                (project.context.mode, project.context.stack, project.session()),
            )

        setup.apply(100)
        data = hr.range(2).map(look)
        loader = start(data)
        for epoch in range(101, 104):
            same(data, loader)
            setup.apply(epoch)
            Planet.EARTH.pull = epoch

        project.table[5] = 1.0
        computed = lambda _: getattr(importlib.import_module("project"), "TABLE".lower())[5]
        assert "project.table" in refusal(hr.range(1).map(computed))
    """,
}

RESETS = {
    "store": """
        import pathlib

        texts, first = {}, None

        def read():
            return pathlib.Path("text").read_text()

        def cached(i):
            global first
            if first is None:
                first = read()
            return texts.setdefault(i, read()), first

        def forget():
            global first
            first = None

        class Passes:
            def __init__(self):
                self.passes = self.level = 0

            def __iter__(self):
                self.passes += 1
                yield self.passes

        def rewind(stream):
            stream.passes = 0
            stream.level += 1
    """,
    "main": """
        import pathlib
        import store

        class Data:
            shared = {}

            def __init__(self):
                self.cache, self.text = {}, None

            def __call__(self, i):
                self.text = self.text or store.read()
                return self.text, self.cache.setdefault(i, store.read())

            def reset(self):
                self.cache, self.text = {}, None

        class Listed:
            def __init__(self, size):
                self.size, self.epoch, self.rate, self.owner = size, 0, 1, None

            def __reduce__(self):
                return Listed, (self.size,)

            def set_epoch(self, epoch):
                self.epoch = epoch

            def __call__(self, i):
                self.owner = self.owner or os.getpid()
                return self.epoch, self.rate, self.owner == os.getpid()

        data, listed, stream = Data(), Listed(2), store.Passes()
        of_class = lambda i: Data.shared.setdefault(i, store.read())
        pathlib.Path("text").write_text("")
        datasets = [hr.range(2).map(fn) for fn in (store.cached, data, of_class, listed)]
        datasets.append(hr.source(stream))
        loaders = [start(each, workers=1) for each in datasets]
        for epoch in range(3):
            pathlib.Path("text").write_text(f"version {epoch}")
            store.texts.clear()
            store.forget()
            data.reset()
            Data.shared.clear()
            listed.set_epoch(epoch)
            listed.rate = 10 * epoch
            store.rewind(stream)
            listed(0)
            got = [list(loader) for loader in loaders]  # The trainer's caches stay empty.
            both = [(store.read(), store.read())] * 2
            assert got[:3] == [both, both, [store.read()] * 2], got
            assert got[3:] == [[(epoch, 10 * epoch, True)] * 2, [1]], got
    """,
}

AMBIGUOUS = {
    "main": """
        import functools, zlib

        class Project:
            def __init__(self):
                self.rng, self.table = np.random.default_rng(0), None

            def __call__(self, i):
                if self.table is None:
                    self.table = self.rng.normal(size=4)
                return self.table[i]

        class Cached:
            def __init__(self):
                self.rng = np.random.default_rng(0)

            @functools.cached_property
            def matrix(self):
                return self.rng.normal(size=4)

            def __call__(self, i):
                return self.matrix[i]

        rng, table = np.random.default_rng(0), None

        def in_globals(i):
            global table
            if table is None:
                table = rng.normal(size=4)
            return table[i]

        for fn in Project(), Cached(), in_globals:
            assert "at its first use" in refusal(hr.range(4).map(fn))
            fn(0)
            same(hr.range(4).map(fn))

        class Name:
            def __hash__(self):
                return hash("name")

        same(hr.range(2).map(lambda i: (hash((i, 2)), len({Name()}))))
        buckets = hr.range(2).map(lambda i: hash(("user", i)))
        if os.environ.get("PYTHONHASHSEED", "random") == "random":
            assert "zlib.crc32" in refusal(buckets)
        else:
            same(buckets)
    """,
}

BY_NAMES_IN_TEXTS = {
    "locks": """
        import threading
        lock, stats, scale = threading.Lock(), None, 1

        def scaled(i):
            global stats
            with lock:
                if stats is None:
                    stats = scale
            return stats * i
    """,
    "main": """
        import collections.abc, threading
        from unittest import mock
        from PIL import Image
        import locks

        class Unrelated:
            def __init__(self):
                self.lock = threading.Lock()

        def patch(owner, name, value):
            setattr(owner, name, value)

        def look(i):
            image = Image.new("L", (2, 1))
            sizes = image.rotate(90, expand=True).size, image.transpose(2).size
            return sizes, isinstance({}, collections.Mapping), locks.scaled(i), float(table[0])

        for name in ("Mapping", "Sequence"):
            setattr(collections, name, getattr(collections.abc, name))
        table = np.zeros(100_000)
        table.flags.writeable = False
        data = hr.range(2).map(look)
        loader = start(data)
        same(data, loader)
        patch(Image.Image, "rotate", lambda image, *_, **__: image)
        with mock.patch("PIL.Image.Image.transpose", lambda image, _: image):
            assert same(data, loader)[0][0] == ((2, 1), (2, 1))
        locks.scale = 5
        setattr(locks, "stats", None)
        table.flags.writeable = True
        table[0] = 2
        table.flags.writeable = False
        assert same(data, loader)[1] == (((2, 1), (1, 2)), True, 5, 2.0)

        class Labels:
            def __init__(self):
                self.ids = {}

            def __call__(self, row):
                if row["task"] not in self.ids:
                    self.ids[row["task"]] = len(self.ids)
                return self.ids[row["task"]]

        ids, rows = {}, hr.source([{"task": task} for task in "abba"])
        for fn in Labels(), lambda row: ids.setdefault(row["task"], len(ids)):
            assert "numbers values by len(ids)" in refusal(rows.map(fn))
            same(rows.map(fn), start(rows.map(fn), workers=1))
            same(rows.map(fn))
        seen = {}
        same(hr.generate(lambda: (seen.setdefault(task, len(seen)) for task in "abba")))
    """,
}

PROGRAMS = {
    "names in texts": BY_NAMES_IN_TEXTS,
    "patches": PATCHES,
    "resets": RESETS,
    "what could mean two things": AMBIGUOUS,
    "the user's modules": OWN_MODULES,
    "handles in modules": HANDLES_IN_MODULES,
    "libraries": LIBRARIES,
    "an import that registers": AN_IMPORT_THAT_REGISTERS,
    "changes between epochs": CHANGES_BETWEEN_EPOCHS,
    "open files": OPEN_FILES,
    "logging": LOGGING,
    "kept generators": KEPT_GENERATORS,
    "state that no variable shows": HIDDEN_STATE,
    "objects with handles": OBJECTS_WITH_HANDLES,
    "the trainer's files": THE_TRAINERS_FILES,
}


def write(program, folder, options="{}"):
    """Writes its modules into `folder`, and gives its script."""
    for name, text in program.items():
        if name != "main":
            (folder / f"{name}.py").write_text(textwrap.dedent(text))
    return f"OPTIONS = {options}\n{PREAMBLE}{textwrap.dedent(program['main'])}"
