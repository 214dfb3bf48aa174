"""A decoding plugin for pydicom, for compressed grey frames.

pydicom's own plugins hold the interpreter's lock, so threads gain nothing. imagecodecs releases it, and reads
lossless JPEG and JPEG-LS several times as fast. pydicom still finds the frames and corrects their signs.
"""

from functools import cache

lazy import imagecodecs
lazy from pydicom import uid
lazy from pydicom.pixels.decoders.base import Decoder, DecodeRunner


def is_available(syntax: str) -> bool:
    """pydicom asks a plugin this, by this name."""
    lossless_jpeg = (uid.JPEGLossless, uid.JPEGLosslessSV1)
    return syntax in (*lossless_jpeg, *uid.JPEGLSTransferSyntaxes, *uid.JPEG2000TransferSyntaxes)


@cache
def decoder(syntax: str) -> Decoder:
    """One of our own, so that pydicom's stay as the caller has them."""
    made = Decoder(uid.UID(syntax))
    made.add_plugin("imagecodecs", (__name__, decode_frame.__name__))
    return made


def decode_frame(frame: bytes, runner: DecodeRunner) -> bytes:
    if runner.transfer_syntax in uid.JPEG2000TransferSyntaxes:
        pixels = imagecodecs.jpeg2k_decode(frame)
    elif runner.transfer_syntax in uid.JPEGLSTransferSyntaxes:
        pixels = imagecodecs.jpegls_decode(frame)
    else:
        pixels = imagecodecs.jpeg_decode(frame)
    runner.set_option("bits_allocated", 8 * pixels.itemsize)
    return pixels.tobytes()
