"""What `import deepspeed` finds in the processes that a program of `naught run` starts, such as a loader's workers."""

from naught.integrations.deepspeed.importer import install

install()
