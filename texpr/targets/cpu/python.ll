; Runs a host program from Python: without the GIL, and so that a signal's handler can end the run.
;
; Python only notes a signal, and handles it when the main thread next has the GIL. So every 100 ms, between two
; chunks of tasks, that thread takes the GIL and lets it. If the handler raises, all remaining tasks are skipped.

@main = internal global i64 0, align 8
; Only the main thread uses it. 0: not in a run; -1: a handler has raised; else when to look next, in nanoseconds.
@due = internal global i64 0, align 8

; Also called in the child of a fork.
define void @texpr.set_main(i64 %thread) {
  store i64 %thread, ptr @main
  store i64 0, ptr @due
  ret void
}

define internal i1 @on_main() {
  %self = call i64 @pthread_self()
  %main = load i64, ptr @main
  %same = icmp eq i64 %self, %main
  ret i1 %same
}

define internal i64 @now() {
  %time = alloca { i64, i64 }
  call i32 @clock_gettime(i32 6, ptr %time) ; CLOCK_MONOTONIC_COARSE
  %parts = load { i64, i64 }, ptr %time
  %seconds = extractvalue { i64, i64 } %parts, 0
  %rest = extractvalue { i64, i64 } %parts, 1
  %whole = mul i64 %seconds, 1000000000
  %now = add i64 %whole, %rest
  ret i64 %now
}

define internal i64 @later() {
  %now = call i64 @now()
  %later = add i64 %now, 100000000
  ret i64 %later
}

; What the pool asks before each chunk.
define i32 @texpr.interrupted() {
entry:
  %is_main = call i1 @on_main()
  br i1 %is_main, label %state, label %no
state:
  %due = load i64, ptr @due
  switch i64 %due, label %clock [ i64 0, label %no
                                  i64 -1, label %yes ]
clock:
  %now = call i64 @now()
  %early = icmp slt i64 %now, %due
  br i1 %early, label %no, label %look
look:
  store i64 0, ptr @due ; the handler may run a module itself
  %gil = call i32 @PyGILState_Ensure()
  %status = call i32 @PyErr_CheckSignals()
  call void @PyGILState_Release(i32 %gil)
  %raised = icmp ne i32 %status, 0
  %later = call i64 @later()
  %next = select i1 %raised, i64 -1, i64 %later
  store i64 %next, ptr @due
  br i1 %raised, label %yes, label %no
yes:
  ret i32 1
no:
  ret i32 0
}

; %call holds words: whether a signal may end the run, the host program's address, how many arguments it has, the place
; of its first array, and then those arguments. The data of each NumPy array in the list %arrays is filled in, and the
; last three are taken from %arena. A handler's exception is left set, for ctypes to raise.
define void @texpr.run(ptr %call, ptr %arrays, ptr %arena) {
entry:
  %head = load { i64, ptr, i64, i64 }, ptr %call
  %may_end = extractvalue { i64, ptr, i64, i64 } %head, 0
  %program = extractvalue { i64, ptr, i64, i64 } %head, 1
  %words = extractvalue { i64, ptr, i64, i64 } %head, 2
  %first = extractvalue { i64, ptr, i64, i64 } %head, 3
  %arguments = alloca i64, i64 %words
  %given = getelementptr i64, ptr %call, i64 4
  %bytes = shl i64 %words, 3
  call ptr @memcpy(ptr %arguments, ptr %given, i64 %bytes)
  %kept = sub i64 %words, 3
  %tail = getelementptr i64, ptr %arguments, i64 %kept
  call ptr @memcpy(ptr %tail, ptr %arena, i64 24)
  %count = call i64 @PyList_Size(ptr %arrays)
  br label %next
next:
  %number = phi i64 [ 0, %entry ], [ %following, %fill ]
  %more = icmp slt i64 %number, %count
  br i1 %more, label %fill, label %start
fill:
  %array = call ptr @PyList_GetItem(ptr %arrays, i64 %number)
  %field = getelementptr i8, ptr %array, i64 $OBJECT_HEAD
  %data = load ptr, ptr %field
  %place = add i64 %first, %number
  %slot = getelementptr ptr, ptr %arguments, i64 %place
  store ptr %data, ptr %slot
  %following = add i64 %number, 1
  br label %next
start:
  %thread = call ptr @PyEval_SaveThread()
  %is_main = call i1 @on_main()
  %is_asked = icmp ne i64 %may_end, 0
  %is_watched = and i1 %is_main, %is_asked
  br i1 %is_watched, label %watched, label %unwatched
watched:
  %later = call i64 @later()
  store i64 %later, ptr @due
  call void %program(ptr %arguments)
  store i64 0, ptr @due
  br label %done
unwatched:
  call void %program(ptr %arguments)
  br label %done
done:
  call void @PyEval_RestoreThread(ptr %thread)
  ret void
}

declare ptr @memcpy(ptr, ptr, i64)
declare i64 @PyList_Size(ptr)
declare ptr @PyList_GetItem(ptr, i64)
declare i64 @pthread_self()
declare i32 @clock_gettime(i32, ptr)
declare ptr @PyEval_SaveThread()
declare void @PyEval_RestoreThread(ptr)
declare i32 @PyGILState_Ensure()
declare void @PyGILState_Release(i32)
declare i32 @PyErr_CheckSignals()
