"""Each of the mock Slurm's commands is this program. It hands its arguments to mock_slurm.py, and prints the answer."""

import marshal  # json would double the time that a command takes to start.
import os
import socket
import sys

program = os.path.basename(sys.argv[0])
with socket.socket(socket.AF_UNIX) as connection:
    connection.connect(os.environ["SLURM_CONF"])
    connection.sendall(marshal.dumps((program, sys.argv[1:], dict(os.environ), os.getcwd(), os.getpid())))
    answer = marshal.load(connection.makefile("rb"))

if "step" in answer:  # srun becomes the step's one task.
    os.execvpe(answer["step"][0], answer["step"], answer["variables"])
sys.stdout.write(answer.get("output", ""))
sys.stderr.write(answer.get("errors", ""))
sys.exit(answer.get("status", 0))
