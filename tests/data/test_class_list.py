"""Tests parsing class lists."""

from pathlib import Path

import pytest

from fcdn_edge import InputError
from fcdn_edge.data.class_list import read_class_list


@pytest.mark.parametrize(
    "text",
    [
        "road 1 2 3\nparked car 40 50 255\n",
        '\ufeffname,r,g,b\r\nroad, 1, 2, 3\r\n\r\n,,,\r\n"parked car",40,50,255',
        "id;name;r;g;b\n0;road;1;2;3\n1;parked car;40;50;255\n",
        "# mine\n1 2 3\troad\n40 50 255\t\tparked\u00a0car  \n",
        "B,G,R,Note,Name\n3,2,1,checked,road\n255,50,40,,parked car\n",
        "sep=;\nMy classes;;\n\nname;r;g;b\nroad;1.0;2.0;3.0\nparked car;40.0;50.0;255.0\n",
        "road #010203\nparked car,#2832FF\n",
    ],
)
def test_every_syntax_yields_the_same_classes(text):
    Path("classes.txt").write_bytes(text.encode())
    classes = read_class_list(Path("classes.txt")).classes
    assert (classes.names, classes.colours) == (("road", "parked car"), ((1, 2, 3), (40, 50, 255)))


@pytest.mark.parametrize(
    "content",
    [
        b"",
        b"road",
        b"road\nRoad",
        b"My classes\nroad 1 2 3\ncar 4 5 6",
        b"a 1 2\nb 3 4",
        b"a 1 2 300\nb 1 2 3",
        b"a 1 2 3\nb 1 2 3",
        "a\nb".encode("utf-16"),
        b"name,r,g,b\na,about 1,2,3\nb,4,5,6",
        b"id,name,r,g,b\n0,,1,2,3\n1,,4,5,6",
        b"a,1,2,3\nname,r,g,b\nb,4,5,6\nc,7,8,9",
        b"a 1 2 3\nname,r,g,b\nb,4,5,6\nc,7,8,9",
        b"a #010203\nname,hex\nb,#040506\nc,#070809",
        b"a,1\nb,2\nTotal,3",
        b",0\n,1",
        b"a 0.1 0.2 0.3\nb 1 1 1",
    ],
)
def test_ambiguous_class_lists_are_rejected(content):
    Path("classes.txt").write_bytes(content)
    with pytest.raises(InputError, match=r"classes\.txt"):
        read_class_list(Path("classes.txt"))


def read_names_by_mask_value(text):
    Path("classes.txt").write_text(text, "utf-8")
    class_list = read_class_list(Path("classes.txt"))
    assert class_list.label_by_index[255] == 255
    labels = class_list.label_by_index.items()
    return {value: class_list.classes.names[label] for value, label in labels if label != 255}


@pytest.mark.parametrize(
    "text",
    [
        "classes\nground\nweed\ncrop",
        "Class names\nground\nweed\ncrop",
        "names:\n  - ground\n  - weed\n  - crop",
        "__ignore__\nground\nweed\ncrop",
        "-1 __ignore__\n0 ground\n2 crop\n1 weed",
        "ground,0\ncrop,2\nweed,1\nvoid,255",
        "ground: 0\ncrop: 2\nweed: 1",
        "sep=,\nground\nweed\ncrop",
        "ground\n\n# plants\nweed\ncrop",
        "ground|0\ncrop|2\nweed|1",
        "0:ground\n2:crop\n1:weed",
        "0 = ground\n2 = crop\n1 = weed",
        "0\tground\n2\tcrop\n1\tweed",
        "class_name,class_id\nground,0\ncrop,2\nweed,1",
        "Classes\nclass,name\n0,ground\n2,crop\n1,weed",
        "category,name\nsoil,ground\nplant,weed\nplant,crop",
        "name,description\nground,soil\nweed,any\ncrop,maize",
        "name,pixels\nground,9000\nweed,70\ncrop,300",
        'name,color\nground,"0,0,0"\nweed,1,2,3\ncrop,"(4, 5, 6)"',
    ],
)
def test_mask_values_map_to_the_listed_names(text):
    assert read_names_by_mask_value(text) == {0: "ground", 1: "weed", 2: "crop"}


@pytest.mark.parametrize(
    "text, expected",
    [
        ("road\n2 wheeler", ["road", "2 wheeler"]),
        ("road\ncar|truck", ["road", "car|truck"]),
        ("lane 1\nlane 2", ["lane 1", "lane 2"]),
        ("0,2 wheeler\n1,4 wheeler", ["2 wheeler", "4 wheeler"]),
        ("name\nroute 66\nzone 2", ["route 66", "zone 2"]),
        ("name\nprice labels\nshelf", ["price labels", "shelf"]),
        ("0,label\n1,bottle", ["label", "bottle"]),
    ],
)
def test_names_can_contain_numbers_and_header_words(text, expected):
    assert read_names_by_mask_value(text) == dict(enumerate(expected))


@pytest.mark.parametrize(
    "text",
    [
        "My classes\nground\nweed",
        "Field survey:\nground\nweed",
        "Field survey\n\nground\nweed",
        "ground 0\ncrop 2\nweed 1",
        "1. ground\n2. weed",
        "ground,soil\nweed,any",
        "ground,0,1,2,3\nweed,1,4,5,6",
        "name,code\nground,0\ncrop,2\nweed,1",
        "id,name,value\n1,ground,0\n2,weed,1",
    ],
)
def test_an_ambiguous_line_is_named(text):
    with pytest.raises(InputError, match=r"classes\.txt, line 1 \("):
        read_names_by_mask_value(text)


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "cp1252"])
def test_another_encoding_is_reported(encoding):
    Path("classes.txt").write_text("Stra\u00dfe\nGeb\u00e4ude", encoding)
    with pytest.raises(InputError, match="is not UTF-8"):
        read_class_list(Path("classes.txt"))
