from unittest.mock import Mock

import numpy as np
import pytest

from fcdn_edge.video.overlay import OverlayRenderer
from tests.helpers import ROOT
from tests.runtime.classifiers import write_case

STORED = np.load(ROOT / "tests/stored/1/expected.npz")
FRAME = STORED["frame"]
SIZE = FRAME.shape[1::-1]


def create_node(ros, *subscribed_names):
    node = ros.node.SegmenterNode()
    for name in subscribed_names:
        node.publishers_by_topic[f"~/{name}"].subscription_count = 1
    return node


def test_outputs_have_the_inputs_header_and_the_models_results(ros):
    node = create_node(ros, "mask", "confidence", "overlay")
    message = ros.pack_image(FRAME[..., ::-1], "bgr8", SIZE, padding_bytes=5, seconds=7)
    node.receive(message)
    expected = node.segmenter.predict(FRAME, confidence=True)
    assert (expected.mask == STORED["mask"]).mean() > 0.99
    overlay = OverlayRenderer(node.segmenter.classes).render(FRAME, expected.mask)
    for topic, encoding, pixels in [
        ("~/mask", "mono8", expected.mask),
        ("~/confidence", "32FC1", expected.confidence.astype("<f4")),
        ("~/overlay", "rgb8", overlay),
    ]:
        [output] = node.publishers_by_topic[topic].messages
        assert output.header == message.header
        assert (output.width, output.height, output.encoding) == (*SIZE, encoding)
        assert output.step * output.height == len(output.data) and not output.is_bigendian
        assert output.data.tobytes() == pixels.tobytes()
    assert node.parameters["class_names"] == list(node.segmenter.classes.names)


@pytest.mark.parametrize("names", [[], ["mask"], ["confidence"], ["overlay"]])
def test_only_outputs_with_a_subscriber_are_computed(ros, monkeypatch, names):
    node = create_node(ros, *names)
    predict = node.segmenter.predict = Mock(wraps=node.segmenter.predict)
    render = Mock(return_value=FRAME)
    monkeypatch.setattr(OverlayRenderer, "render", render)
    node.receive(ros.pack_image(FRAME, "rgb8", SIZE))
    published_topics = [topic for topic, x in node.publishers_by_topic.items() if x.messages]
    assert published_topics == [f"~/{name}" for name in names]
    confidence_flags = [call.kwargs["confidence"] for call in predict.call_args_list]
    assert confidence_flags == [name == "confidence" for name in names]
    assert render.called == ("overlay" in names)


def test_only_the_newest_queued_image_is_segmented(ros):
    node = create_node(ros, "mask")
    node.receive(*(ros.pack_image(FRAME, "rgb8", SIZE, seconds=index) for index in range(4)))
    assert [x.header.stamp.sec for x in node.publishers_by_topic["~/mask"].messages] == [3]


def test_an_invalid_image_is_logged_and_the_next_is_segmented(ros):
    node = create_node(ros, "mask")
    node.receive(ros.pack_image(FRAME, "jpeg", SIZE))
    node.receive(ros.pack_image(FRAME, "rgb8", SIZE))
    assert len(node.errors) == 1 and "'jpeg' is not supported" in node.errors[0]
    assert len(node.publishers_by_topic["~/mask"].messages) == 1


def test_main_returns_when_ros_shuts_down(ros):
    ros.rclpy.spin = Mock(side_effect=ros.node.ExternalShutdownException)
    ros.node.main()
    assert ros.rclpy.spin.called and ros.rclpy.calls == ["init", "try_shutdown"]


def test_main_reports_a_missing_model_in_one_line(ros, capsys):
    ros.rclpy.parameter_overrides["model"] = "missing.onnx"
    with pytest.raises(SystemExit, match="2"):
        ros.node.main()
    assert capsys.readouterr().err.startswith("Error: missing.onnx does not exist")


def test_main_refuses_a_classifier(ros, capsys):
    write_case()
    ros.rclpy.parameter_overrides["model"] = "model.onnx"
    with pytest.raises(SystemExit, match="2"):
        ros.node.main()
    assert capsys.readouterr().err.startswith("Error: model.onnx is a classifier")
