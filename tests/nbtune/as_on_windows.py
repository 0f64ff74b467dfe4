"""Once imported, nbtune's own modules see the standard library of Windows. Other libraries see the real one."""

import builtins
import types
import warnings

_OURS = ("nbtune", "notebook_ext", "autotune", "compiler")
_ABSENT_MODULES = {"fcntl", "grp", "posix", "pty", "pwd", "resource", "termios", "tty"}
_ABSENT_NAMES = {
    "os": "O_CLOEXEC O_DIRECTORY O_NOFOLLOW O_NONBLOCK chown fchmod fchown fork geteuid getloadavg getpgid getuid "
    "killpg nice pread register_at_fork sched_getaffinity setsid statvfs sysconf uname",
    "signal": "SIGALRM SIGCHLD SIGHUP SIGKILL SIGPIPE SIGUSR1 alarm pthread_kill pthread_sigmask setitimer",
    "socket": "AF_UNIX",
}
_CHANGED = {"os": {"name": "nt"}, "sys": {"platform": "win32"}, "platform": {"system": lambda: "Windows"}}
_real_import = builtins.__import__


def _disguised(module):
    absent, changed = _ABSENT_NAMES.get(module.__name__, "").split(), _CHANGED.get(module.__name__, {})

    class Disguise(types.ModuleType):
        def __getattr__(self, name):
            if name in absent:
                raise AttributeError(f"module {module.__name__!r} has no attribute {name!r} on Windows")
            return changed[name] if name in changed else getattr(module, name)

        def __setattr__(self, name, value):
            setattr(module, name, value)

    return Disguise(module.__name__)


def _import(name, globals=None, locals=None, fromlist=(), level=0):
    is_ours = (globals or {}).get("__name__", "").partition(".")[0] in _OURS
    if is_ours and name in _ABSENT_MODULES:
        raise ModuleNotFoundError(f"No module named {name!r} on Windows", name=name)
    module = _real_import(name, globals, locals, fromlist, level)
    return _disguised(module) if is_ours and (name in _ABSENT_NAMES or name in _CHANGED) else module


builtins.__import__ = _import
# The default encoding is not UTF-8 there. Python warns of its use if run with -X warn_default_encoding.
warnings.filterwarnings("error", category=EncodingWarning, module=rf"({'|'.join(_OURS)})\b")
