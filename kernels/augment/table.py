"""The table of drawn parameters that every augmenting back end takes: one float32 row for each view.

A row of zeros with a crop leaves the crop as it is. The steps run in the order of the columns.
"""

from math import ceil

LEFT, TOP, WIDTH, HEIGHT = range(4)  # the crop, in whole pixels; it is resized bilinearly, with antialiasing
TRANSPOSE, FLIP_X, FLIP_Y = range(4, 7)
STAINED = 7
STAIN = 8  # a 3 x 4 affine map, row by row, of each pixel's log2((grey level + 1) / 256)
JITTER = 20  # SLOTS pairs: one of the steps below, and its amount
# hue moves by so many turns, and HSV saturation grows by this share
HSV_HUE = 28
HSV_GAIN = 29
GREY, SIGMA, SOLARISE = range(30, 33)
COLUMNS = 33

SLOTS = 4
NOTHING, BRIGHTNESS, CONTRAST, SATURATION, HUE = range(5)

LUMA = (0.2989, 0.587, 0.114)  # torchvision's
SOLARISE_FROM = 128 / 255
BLUR_REACH = 3  # in sigmas, rounded up to whole pixels
MAX_SIGMA = 2
MAX_RADIUS = ceil(BLUR_REACH * MAX_SIGMA)
