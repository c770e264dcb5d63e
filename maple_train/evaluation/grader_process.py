"""The child process of `Grader`: a JSON line in, a JSON line out, and death when out of time.

math-verify's own time limit is a Python signal handler, which works on the main thread only and
never fires inside one long C call such as 9**9**9. The kernel's default action for SIGPROF needs
no help from Python, ends an orphan too, and counts CPU time, so a busy machine changes no mark.
"""

import json
import logging
import signal
import sys
import warnings

from maple_train.evaluation.equivalence import equivalent
from maple_train.evaluation.extraction import final_answer, gold_answer


def serve(seconds: float) -> None:
    replies, sys.stdout = sys.stdout, sys.stderr
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    equivalent([r"\sqrt{4}"], ["2"])  # the parser builds its tables on first use
    print("ready", file=replies, flush=True)
    for line in sys.stdin:
        response, golds = json.loads(line)
        signal.setitimer(signal.ITIMER_PROF, seconds)
        answer = final_answer(response)
        gold = [part for text in golds for part in gold_answer(text)]
        correct = equivalent(answer, gold)
        signal.setitimer(signal.ITIMER_PROF, 0)
        print(json.dumps([correct, ", ".join(answer) or None]), file=replies, flush=True)


if __name__ == "__main__":
    serve(float(sys.argv[1]))
