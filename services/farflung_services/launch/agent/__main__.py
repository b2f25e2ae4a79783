"""python -m farflung_services.launch.agent SPEC"""

import sys

from farflung.schema.errors import FarflungError
from farflung_services.launch.agent.context import JobContext
from farflung_services.launch.spec import FAILED, TERMINATED, JobSpec, Report


def main() -> int:
    context = JobContext(JobSpec.model_validate_json(sys.argv[1]))
    from farflung_services.launch.agent import check, learner, services  # slow, so signals are caught before it

    context.report(Report("starting", context.spec.role))
    try:
        last = {"services": services.serve, "check": check.check}.get(context.spec.role, learner.train)(context)
    except FarflungError as error:
        last = Report("failed", str(error))
    context.report(last)
    return {"failed": FAILED, "stopped": TERMINATED}.get(last.state, 0)


if __name__ == "__main__":
    sys.exit(main())
