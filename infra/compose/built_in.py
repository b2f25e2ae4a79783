"""Run `farflung train` or `farflung evaluate`, and end without a failure if the run is of another model.

Compose would start a failed one again for ever.
"""

import sys

from farflung.schema.errors import FarflungError, ModelMismatchError
from farflung_services.cli.main import app

try:
    app(prog_name="farflung")
except ModelMismatchError:
    print("This run trains another model, so the built-in one takes no part. LEARNERS=0 in .env starts no learner.")
except FarflungError as error:
    sys.exit(f"error: {error}")
