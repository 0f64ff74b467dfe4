"""One model is traced or checked at a time, since both change the whole process while they last.

They replace `nn.Module.__call__` and entries of torch's dispatch tables, rewind the generators and silence logging.
"""

import threading

compile_lock = threading.RLock()
"""Take it after a controller's own lock, and never wait for it while Dynamo holds its own."""
