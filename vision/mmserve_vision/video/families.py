"""The families that take video."""

from msgspec import structs

from mmserve_vision.families import Family, LlavaOnevision, Qwen
from mmserve_vision.families.settings import Json
from mmserve_vision.video.base import VideoLimits
from mmserve_vision.video.onevision import OnevisionVideo, read_onevision_video
from mmserve_vision.video.qwen import Qwen2Video, Qwen3Video, read_qwen_video

Video = Qwen2Video | Qwen3Video | OnevisionVideo


def read_video(
    family: Family, config: Json, saved: Json, limits: VideoLimits
) -> tuple[Family, Video | None]:
    """The family, with room for its largest video, and what it does with one.

    `saved` holds the video processor's settings. Raises a ValueError for one we cannot honour.
    """
    if isinstance(family, Qwen):
        video = read_qwen_video(family, config, saved, limits)
        return structs.replace(family, video_rows=limits.tokens), video
    if isinstance(family, LlavaOnevision):
        tiled = read_onevision_video(family, saved, limits)
        return structs.replace(family, video_frames=tiled.most_frames), tiled
    return family, None
