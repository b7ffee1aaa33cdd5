"""The system's C identifiers that a generated one could equal, since it joins an op's name and another word."""

# For each last word, the words that come before it in the C library, OpenMP, a vendor's runtime or the simulators.
_PREFIXES = {
    "create": """acc argz authdes authnone authunix clnt clntraw clnttcp clntudp clntunix epoll memfd pthread
        pthread_key svcfd svcraw svctcp svcudp svcunix svcunixfd thrd timer timerfd tss xdrmem xdrrec xdrstdio
        xpu_event xpu_stream MPI_Cart MPI_Comm MPI_Dims MPI_Graph MPI_Info MPI_Intercomm MPI_Op MPI_Win""",
    "destroy": """cnd mtx posix_spawn_file_actions posix_spawnattr pthread_attr pthread_barrier pthread_barrierattr
        pthread_cond pthread_condattr pthread_mutex pthread_mutexattr pthread_rwlock pthread_rwlockattr pthread_spin
        sem""",
    "error": "aio argp gai GOMP",
    "run": "sim svc",
    "t": """blkcnt blksize caddr clock clockid daddr dev div double float fpos fsid gid id ino int8 int16 int32 int64
        intmax intptr key ldiv lldiv locale loff max_align mode nlink off pid pthread ptrdiff quad register sigset size
        ssize time timer uid uint8 uint16 uint32 uint64 uintmax uintptr wchar""",
    "r": "asctime ctime drand48 gmtime lgamma lgammaf localtime qsort rand random strerror strtok",
    "alloc": "aligned",
    "data": "random",
    "exit": "on quick",
    "gettime": "clock timer",
    "list": "va",
    "mask": "fd",
    "memalign": "posix",
    "set": "fd",
}

SYSTEM_SYMBOLS = frozenset(f"{prefix}_{word}" for word, prefixes in _PREFIXES.items() for prefix in prefixes.split())
