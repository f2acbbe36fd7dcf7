"""`naught doctor`: checks that a machine, or all the hosts of a job, can train."""
