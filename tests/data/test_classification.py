"""Classification datasets: class directories, and the published files of CIFAR and SVHN."""

import os
import pickle
import shutil
import struct
import tarfile
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from fcdn_edge import errors
from fcdn_edge.data import classification
from fcdn_edge.data.classification import open_classification_dataset
from fcdn_edge.errors import InputError
from fcdn_edge.types import Classes

CLASS_NAMES = ("apple", "aquarium_fish", "train")
IMAGES = np.random.default_rng(0).integers(0, 256, (36, 32, 32, 3), np.uint8)
LABELS = np.arange(36) % 3
TRAINING_COUNT = 30


def write_files(*names):
    for name in names:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).touch()


def list_samples(dataset, split_name):
    split = dataset.get_split(split_name)
    pairs = zip(split.labels, split.images, strict=True)
    return [(dataset.classes.names[label], path.name) for label, path in pairs]


def encode_python2(value):
    """Return the opcodes that Python 2's cPickle writes for `value` with protocol 2."""
    if isinstance(value, str):
        return b"U" + bytes([len(value)]) + value.encode()
    if isinstance(value, int):
        return b"J" + struct.pack("<i", value)
    if isinstance(value, list):
        return b"](" + b"".join(map(encode_python2, value)) + b"e"
    if isinstance(value, dict):
        return b"}(" + b"".join(encode_python2(x) for item in value.items() for x in item) + b"u"
    return (
        b"cnumpy.core.multiarray\n_reconstruct\ncnumpy\nndarray\nK\x00\x85U\x01b\x87R(K\x01"
        + b"".join(map(encode_python2, value.shape))
        + b"\x86cnumpy\ndtype\nU\x02u1K\x00K\x01\x87R"
        + b"(K\x03U\x01|NNNJ\xff\xff\xff\xffJ\xff\xff\xff\xffK\x00tb\x89T"
        + struct.pack("<i", value.size)
        + value.tobytes()
        + b"tb"
    )


def pickle_python2(value):
    return b"\x80\x02" + encode_python2(value) + b"."


def write_cifar(version):
    """Write IMAGES as the download `version`, and return its directory."""
    # A row has 1024 red, 1024 green and 1024 blue values, each in row-major order.
    rows = np.hstack([IMAGES[..., channel].reshape(-1, 1024) for channel in range(3)])
    is_binary = version.endswith(("bin", "binary"))
    coarse_labels = 2 - LABELS
    if "100" in version:
        batches = {"train": slice(TRAINING_COUNT), "test": slice(TRAINING_COUNT, None)}
        label_columns = {"coarse_labels": coarse_labels, "fine_labels": LABELS}
        names = {"coarse_label_names": ["a", "b", "c"], "fine_label_names": list(CLASS_NAMES)}
        files = {f"{key}.txt": "\n".join(x).encode() for key, x in names.items() if is_binary}
        files = files or {"meta": pickle_python2(names)}
    else:
        batches = {f"data_batch_{index + 1}": slice(6 * index, 6 * index + 6) for index in range(5)}
        batches["test_batch"] = slice(TRAINING_COUNT, None)
        label_columns = {"labels": LABELS}
        files = {
            "batches.meta": pickle_python2({"label_names": list(CLASS_NAMES), "num_vis": 3072})
        }
        if is_binary:
            files = {"batches.meta.txt": "\n".join(CLASS_NAMES).encode() + b"\n\n"}
    for name, indices in batches.items():
        if is_binary:
            records = np.column_stack([*label_columns.values(), rows])
            files[f"{name}.bin"] = records[indices].astype(np.uint8).tobytes()
        else:
            labels = {key: column[indices].tolist() for key, column in label_columns.items()}
            files[name] = pickle_python2({"batch_label": name, "data": rows[indices], **labels})
    directory = Path("download", version)
    directory.mkdir(parents=True)
    for name, content in files.items():
        (directory / name).write_bytes(content)
    return directory


def archive_directory(directory):
    with tarfile.open("download/cifar.tar.gz", "w:gz") as archive:
        archive.add(directory, directory.name)
    return Path("download/cifar.tar.gz")


def assert_has_images(dataset, labels):
    def read_pairs(*split_names):
        splits = map(dataset.get_split, split_names)
        return [(x.labels[i], x.read_image(i).tobytes()) for x in splits for i in range(len(x))]

    expected = [(label, image.tobytes()) for label, image in zip(labels, IMAGES, strict=True)]
    assert sorted(read_pairs("train", "val")) == sorted(expected[:TRAINING_COUNT])
    assert read_pairs("test") == expected[TRAINING_COUNT:]
    assert dataset.get_split("test").labels.dtype == np.int64


@pytest.mark.filterwarnings("ignore:.*(numpy.core|align)")
def test_python2_pickle_of_the_tests_is_one_that_numpy_loads():
    loaded = pickle.loads(pickle_python2({"data": IMAGES[0, 0]}), encoding="bytes")
    assert np.array_equal(loaded[b"data"], IMAGES[0, 0])


@pytest.mark.parametrize(
    "version",
    ["cifar-10-batches-py", "cifar-10-batches-bin", "cifar-100-python", "cifar-100-binary"],
)
def test_cifar_is_read_extracted_or_archived(version):
    directory = write_cifar(version)
    archive = archive_directory(directory)
    datasets = [open_classification_dataset(path) for path in (directory, "download", archive)]
    shutil.rmtree(directory)
    for dataset in [*datasets, open_classification_dataset("download")]:
        assert dataset.name == ("CIFAR-100" if "100" in version else "CIFAR-10")
        assert dataset.classes.names == CLASS_NAMES
        assert_has_images(dataset, LABELS)


@pytest.mark.parametrize("filename", ["batches.meta", "data_batch_3"])
@pytest.mark.parametrize("function, arguments", [(os.mkdir, ()), (np.save, (0,))])
def test_pickled_code_is_refused_and_does_not_run(filename, function, arguments):
    class Payload:
        def __reduce__(self):
            return function, ("marker.npy", *arguments)

    directory = write_cifar("cifar-10-batches-py")
    (directory / filename).write_bytes(pickle.dumps({b"data": Payload()}))
    for path in (directory, archive_directory(directory)):
        with pytest.raises(InputError, match=f"{filename}.*pickled code"):
            open_classification_dataset(path)
    assert not Path("marker.npy").exists()


@pytest.mark.parametrize(
    "version, filename, corrupt, message",
    [
        ("cifar-10-batches-bin", "data_batch_2.bin", lambda x: x[:-1], "is damaged"),
        ("cifar-10-batches-bin", "test_batch.bin", lambda x: b"", "0 labels"),
        ("cifar-10-batches-bin", "test_batch.bin", lambda x: b"\3" + x[1:], "outside 0 to 2"),
        ("cifar-100-python", "train", lambda x: x[:5000], "truncated"),
        ("cifar-100-python", "train", lambda x: x.replace(b"\2u1", b"\2O8"), "not uint8"),
        ("cifar-100-python", "meta", lambda x: pickle.dumps([]), "is damaged"),
    ],
)
def test_damaged_cifar_file_is_named(version, filename, corrupt, message):
    path = write_cifar(version) / filename
    path.write_bytes(corrupt(path.read_bytes()))
    with pytest.raises(InputError, match=f"{filename} .*{message}"):
        open_classification_dataset("download")


def test_incomplete_or_ambiguous_download_is_refused():
    directory = write_cifar("cifar-10-batches-py")
    archive = archive_directory(directory)
    archive.write_bytes(archive.read_bytes()[:50_000])
    with pytest.raises(InputError, match=r"cifar\.tar\.gz is damaged"):
        open_classification_dataset(archive)
    (directory / "data_batch_4").unlink()
    with pytest.raises(InputError, match="lacks data_batch_4"):
        open_classification_dataset("download")
    write_cifar("cifar-100-python")
    with pytest.raises(InputError, match="different datasets"):
        open_classification_dataset("download")


def test_svhn_has_the_digit_0_for_the_label_10():
    savemat = pytest.importorskip("scipy.io").savemat
    digits = np.arange(36) % 10
    stored_labels = np.where(digits, digits, 10).astype(np.uint8)[:, None]
    for name, indices in {
        "train": slice(TRAINING_COUNT),
        "test": slice(TRAINING_COUNT, 36),
    }.items():
        arrays = {"X": np.stack(IMAGES[indices], 3), "y": stored_labels[indices]}
        savemat(f"{name}_32x32.mat", arrays, do_compression=True)
    dataset = open_classification_dataset(".")
    assert dataset.classes.names == tuple("0123456789")
    assert_has_images(dataset, digits)
    Path("test_32x32.mat").write_bytes(Path("test_32x32.mat").read_bytes()[:500])
    with pytest.raises(InputError, match=r"test_32x32\.mat is damaged"):
        open_classification_dataset(".")


def test_svhn_without_scipy_names_the_extra(monkeypatch):
    write_files("train_32x32.mat")
    monkeypatch.setattr(errors, "find_spec", lambda name: None)
    with pytest.raises(InputError, match=r"needs scipy.*train extra"):
        open_classification_dataset(".")


def test_split_directories_share_one_class_list_and_no_image_is_read(caplog):
    write_files(
        *("Training/rain/drive1/a.JPG", "Training/fog/b.png", "valid/Rain/c.webp"),
        *("test/snow/d.jpeg", "test/unlabeled.jpg", "backup.tar.gz", "Training/fog/meta"),
        *("Training/.DS_Store", "Training/fog/._b.png", "Training/.cache/e.png", "README.txt"),
    )
    dataset = open_classification_dataset(".")
    assert dataset.classes.names == ("fog", "rain", "snow")
    assert list_samples(dataset, "train") == [("fog", "b.png"), ("rain", "a.JPG")]
    assert list_samples(dataset, "val") == [("rain", "c.webp")]
    assert list_samples(dataset, "test") == [("snow", "d.jpeg")]
    assert "unlabeled.jpg" in caplog.text
    with pytest.raises(InputError, match=r"b\.png is not a readable image"):
        dataset.get_split("train").read_image(0)


def test_class_named_train_is_not_a_split():
    write_files("bus/clip/a.png", "train/b.png")
    dataset = open_classification_dataset(".")
    assert list_samples(dataset, "train") == [("bus", "a.png"), ("train", "b.png")]
    with pytest.raises(InputError, match="no test images; its splits are: train"):
        dataset.get_split("test")


def test_image_is_read_as_rgb_at_its_own_size():
    write_files("a/0.png", "b/0.png")
    Image.fromarray(IMAGES[0, :20]).save("b/0.png")
    split = open_classification_dataset(".").get_split("train")
    assert np.array_equal(split.read_image(1), IMAGES[0, :20])


def test_validation_split_is_stratified_fixed_and_not_from_test(monkeypatch):
    sizes = {"a": 60, "b": 30, "c": 2, "d": 1}
    write_files(*(f"train/{x}/{i}.png" for x, size in sizes.items() for i in range(size)))
    write_files("test/a/test.png")
    dataset = open_classification_dataset(".")
    samples = list_samples(dataset, "val")
    assert np.bincount(dataset.get_split("val").labels).tolist() == [6, 3, 1]
    assert len({*samples, *list_samples(dataset, "train")} - {("a", "test.png")}) == 93
    # A run is resumed, and its weights are gated, on other machines and with later releases.
    assert [name for _, name in samples[:6]] == [
        "2.png",
        "13.png",
        "16.png",
        "30.png",
        "51.png",
        "55.png",
    ]
    monkeypatch.setattr(classification, "MAX_VALIDATION_COUNT", 5)
    labels = open_classification_dataset(".").get_split("val").labels
    assert np.bincount(labels).tolist() == [3, 1, 1]


def test_labels_are_aligned_to_a_model_by_name():
    write_files("fog/a.png", "rain/b.png")
    dataset = open_classification_dataset(".")
    aligned = dataset.align_classes(Classes(("Rain", "snow", "Fog")))
    assert aligned.get_split("train").labels.tolist() == [2, 0]
    with pytest.raises(InputError, match="'fog', which the model lacks"):
        dataset.align_classes(Classes(("rain", "snow")))


@pytest.mark.parametrize(
    "names, message",
    [
        ([], "does not exist"),
        (["data/train/fog/a.png", "data/unlabeled/b.png"], "can be a split, or a class"),
        (["data"], "not a classification dataset"),
        (["data/a.png", "data/b.png"], "0 classes"),
        (["data/train/fog/a.png", "data/val/fog/b.png"], "1 classes"),
        (["data/train/a.png", "data/val/b.png"], "0 classes"),
    ],
)
def test_other_paths_are_refused(names, message):
    write_files(*names)
    with pytest.raises(InputError, match=message):
        open_classification_dataset("data")
