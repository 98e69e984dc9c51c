"""Images: reading what a client sends, and turning it into a model's ids and pixels.

Importing this package loads neither Pillow nor transformers. The first image does.
"""

from trueroll.core.parts import data_url
from trueroll.vision.decoding import decode, flattened, media_type
from trueroll.vision.limits import WIDEST_LIMITS, ImageLimits
from trueroll.vision.pixels import Pixels
from trueroll.vision.processor import ImageProcessor, takes_no_images
from trueroll.vision.sources import read_image, read_images, wait_for_images
