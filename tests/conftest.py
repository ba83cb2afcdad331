import signal

# A shell starts background jobs with SIGINT ignored. The servers that tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
