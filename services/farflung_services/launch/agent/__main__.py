"""python -m farflung_services.launch.agent ORDERS"""

import sys

from farflung.schema.errors import FarflungError
from farflung_services.launch.agent.post import Post
from farflung_services.launch.orders import FAILED, TERMINATED, Orders, Report


def main() -> int:
    post = Post(Orders.model_validate_json(sys.argv[1]))
    from farflung_services.launch.agent import check, learner, services  # slow, so signals are caught before it

    post.report(Report("starting", post.orders.role))
    try:
        last = {"services": services.serve, "check": check.check, "learner": learner.train}[post.orders.role](post)
    except FarflungError as error:
        last = Report("failed", str(error))
    post.report(last)
    return {"failed": FAILED, "stopped": TERMINATED}.get(last.news, 0)


if __name__ == "__main__":
    sys.exit(main())
