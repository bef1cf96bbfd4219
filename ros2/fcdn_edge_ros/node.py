"""The node, which subscribes to `image` and publishes `~/mask`, `~/confidence` and `~/overlay`."""

from __future__ import annotations

import sys
from contextlib import suppress
from typing import Any

import rclpy
from rcl_interfaces.msg import ParameterDescriptor
from rclpy.executors import ExternalShutdownException
from rclpy.node import Node
from rclpy.qos import QoSProfile, ReliabilityPolicy
from rclpy.qos_overriding_options import QoSOverridingOptions
from sensor_msgs.msg import Image

import fcdn_edge
from fcdn_edge import defaults
from fcdn_edge.video.overlay import OverlayRenderer
from fcdn_edge_ros.images import decode_image, encode_image

OUTPUT_ENCODINGS = {"mask": "mono8", "confidence": "32FC1", "overlay": "rgb8"}
_LOG_INTERVAL_SECONDS = 5.0


class SegmenterNode(Node):
    """Segments the newest image, and computes only the outputs that have a subscriber.

    Raises:
        FcdnError: The model cannot be loaded with the node's parameters.
    """

    def __init__(self) -> None:
        super().__init__("segmenter")
        self.segmenter = fcdn_edge.load(
            self._declare_constant("model", defaults.MODEL_NAME),
            self._declare_constant("backend", "auto"),
            threads=self._declare_constant("threads", 0) or None,
            task="segment",
        )
        self._declare_constant("class_names", list(self.segmenter.classes.names))
        self._renderer = OverlayRenderer(self.segmenter.classes)
        # A reliable publisher and a best-effort subscription match peers of either reliability.
        self._output_publishers = {
            name: self.create_publisher(Image, f"~/{name}", QoSProfile(depth=1))
            for name in OUTPUT_ENCODINGS
        }
        # At depth 1, the middleware keeps only the newest image that arrives during a callback.
        self.create_subscription(
            Image,
            "image",
            self._segment_image,
            QoSProfile(depth=1, reliability=ReliabilityPolicy.BEST_EFFORT),
            qos_overriding_options=QoSOverridingOptions.with_default_policies(),
        )

    def _declare_constant(self, name: str, default: Any) -> Any:
        return self.declare_parameter(name, default, ParameterDescriptor(read_only=True)).value

    def _segment_image(self, message: Image) -> None:
        publishers = {
            name: publisher
            for name, publisher in self._output_publishers.items()
            if publisher.get_subscription_count()
        }
        if not publishers:
            return
        try:
            frame = decode_image(message)
            prediction = self.segmenter.predict(frame, confidence="confidence" in publishers)
        except fcdn_edge.InputError as error:
            self.get_logger().error(
                f"skipping an image: {error}", throttle_duration_sec=_LOG_INTERVAL_SECONDS
            )
            return
        for name, publisher in publishers.items():
            if name == "overlay":
                pixels = self._renderer.render(frame, prediction.mask)
            else:
                pixels = getattr(prediction, name)
            publisher.publish(encode_image(pixels, OUTPUT_ENCODINGS[name], message.header))


def main() -> None:
    """Run the node until ROS shuts down. An FcdnError ends the process with its exit status."""
    rclpy.init()
    try:
        with suppress(KeyboardInterrupt, ExternalShutdownException):
            node = SegmenterNode()
            with node.segmenter:
                rclpy.spin(node)
    except fcdn_edge.FcdnError as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(error.exit_status)
    finally:
        rclpy.try_shutdown()
