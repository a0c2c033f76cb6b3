"""Call MODULE:FUNCTION on each input in turn. LazySlide's environment runs this too, so it imports nothing of ours."""

import json
import sys
import time
from pathlib import Path
from pkgutil import resolve_name

if __name__ == "__main__":
    target, launched, runs = sys.argv[1], float(sys.argv[2]), json.loads(sys.argv[3])
    function, began, seconds = resolve_name(target), launched, {}  # the first call pays for the start and the imports
    for size, (given, out, options) in runs.items():
        function(Path(given), Path(out), **options)
        seconds[size], began = time.time() - began, time.time()
    print(json.dumps(seconds))
