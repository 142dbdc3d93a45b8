import sys

# The stand-in cannot be unloaded, so what needs it is collected only in the process that test_stand_in.py starts.
collect_ignore = ["stand_in"] + ([] if "tests.devices.stand_in.device" in sys.modules else ["on_stand_in"])
