import signal

# A shell starts a background job with Ctrl-C ignored, and every process of the job inherits that.
# The tests that interrupt themselves, or a process that they start, need it to be heard.
signal.signal(signal.SIGINT, signal.default_int_handler)
