"""One step on the device, and the processes that own the device."""
