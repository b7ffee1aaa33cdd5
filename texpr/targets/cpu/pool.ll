; The thread pool that every module shares.
;
; A job's tasks are cut into chunks, and each worker is dealt a run of them, so that it reads
; memory in order and meets the same data in the next kernel. It takes its own from the front, and
; then helps the others from the back. A worker's ticket holds that run:
;   bits 48 and up: the job's worker count    24 to 47: the end    0 to 23: the next chunk
; Workers spin briefly between jobs, then sleep. The caller never waits for one that has not woken.

@tickets = internal global [256 x [16 x i64]] zeroinitializer, align 128
@job = internal global { ptr, ptr, i64, i64 } zeroinitializer, align 128 ; kernel, table, tasks, chunk
@workers = internal global i64 0, align 8
@epoch = internal global i64 0, align 128
@unfinished = internal global i64 0, align 128
@busy = internal global i64 0, align 128
@started = internal global i64 0, align 8
@sleepers = internal global i64 0, align 128
@mutex = internal global [128 x i8] zeroinitializer, align 16
@wake = internal global [128 x i8] zeroinitializer, align 16
@interrupted = internal global ptr null, align 8

; Gives the pool an `i32 ()` that says whether the calling thread's run is to end early.
define void @texpr.watch(ptr %interrupted) {
  store ptr %interrupted, ptr @interrupted
  ret void
}

; Runs one chunk, unless the run is ending. Only worker 0, which is the caller's thread, can know that.
define internal void @run_chunk(ptr %kernel, ptr %table, i64 %first, i64 %last, i64 %worker) {
entry:
  %interrupted = load ptr, ptr @interrupted
  %watched = icmp ne ptr %interrupted, null
  %caller = icmp eq i64 %worker, 0
  %asks = and i1 %watched, %caller
  br i1 %asks, label %ask, label %run
ask:
  %answer = call i32 %interrupted()
  %ending = icmp ne i32 %answer, 0
  br i1 %ending, label %done, label %run
run:
  call void %kernel(ptr %table, i64 %first, i64 %last, i64 %worker)
  br label %done
done:
  ret void
}

; Also called in the child of a fork, which has none of the parent's threads.
define void @texpr.reset() {
  call void @llvm.memset.p0.i64(ptr @tickets, i8 0, i64 32768, i1 false)
  store i64 0, ptr @unfinished
  store i64 0, ptr @busy
  store i64 0, ptr @started
  store i64 0, ptr @sleepers
  call i32 @pthread_mutex_init(ptr @mutex, ptr null)
  call i32 @pthread_cond_init(ptr @wake, ptr null)
  ret void
}

; Runs the chunks of one ticket, and returns how many that was.
define internal i64 @drain(i64 %worker, i64 %owner) {
entry:
  %address = getelementptr [16 x i64], ptr @tickets, i64 %owner
  %own = icmp eq i64 %worker, %owner
  br label %look
look:
  %count = phi i64 [ 0, %entry ], [ %count, %claim ], [ %more, %run ]
  %ticket = load atomic i64, ptr %address monotonic, align 8
  %next = and i64 %ticket, 16777215
  %high = lshr i64 %ticket, 24
  %end = and i64 %high, 16777215
  %limit = lshr i64 %ticket, 48
  %left = icmp ult i64 %next, %end
  %invited = icmp ult i64 %worker, %limit
  %available = and i1 %left, %invited
  br i1 %available, label %claim, label %done
claim:
  %change = select i1 %own, i64 1, i64 -16777216
  %changed = add i64 %ticket, %change
  %swap = cmpxchg ptr %address, i64 %ticket, i64 %changed acquire monotonic
  %won = extractvalue { i64, i1 } %swap, 1
  br i1 %won, label %run, label %look
run: ; the job cannot change while a claimed chunk is unfinished
  %back = sub i64 %end, 1
  %number = select i1 %own, i64 %next, i64 %back
  %job = load { ptr, ptr, i64, i64 }, ptr @job
  %kernel = extractvalue { ptr, ptr, i64, i64 } %job, 0
  %table = extractvalue { ptr, ptr, i64, i64 } %job, 1
  %tasks = extractvalue { ptr, ptr, i64, i64 } %job, 2
  %chunk = extractvalue { ptr, ptr, i64, i64 } %job, 3
  %first = mul i64 %number, %chunk
  %stop = add i64 %first, %chunk
  %last = call i64 @llvm.umin.i64(i64 %stop, i64 %tasks)
  call void @run_chunk(ptr %kernel, ptr %table, i64 %first, i64 %last, i64 %worker)
  %more = add i64 %count, 1
  br label %look
done:
  ret i64 %count
}

define internal void @work(i64 %worker) {
entry:
  %workers = load atomic i64, ptr @workers monotonic, align 8
  br label %visit
visit:
  %step = phi i64 [ 0, %entry ], [ %following, %visit ]
  %total = phi i64 [ 0, %entry ], [ %sum, %visit ]
  %turn = add i64 %worker, %step
  %owner = urem i64 %turn, %workers
  %count = call i64 @drain(i64 %worker, i64 %owner)
  %sum = add i64 %total, %count
  %following = add i64 %step, 1
  %again = icmp ult i64 %following, %workers
  br i1 %again, label %visit, label %report
report:
  atomicrmw sub ptr @unfinished, i64 %sum release
  ret void
}

define internal ptr @serve(ptr %argument) {
entry:
  %worker = ptrtoint ptr %argument to i64
  br label %job
job:
  %seen = load atomic i64, ptr @epoch acquire, align 8
  call void @work(i64 %worker)
  br label %spin
spin:
  %spins = phi i64 [ 0, %job ], [ %spun, %relax ]
  %now = load atomic i64, ptr @epoch monotonic, align 8
  %fresh = icmp ne i64 %now, %seen
  br i1 %fresh, label %job, label %relax
relax:
  call void @relax(i64 %spins)
  %spun = add i64 %spins, 1
  %tired = icmp ugt i64 %spun, 16384
  br i1 %tired, label %retire, label %spin
retire:
  call i32 @pthread_mutex_lock(ptr @mutex)
  atomicrmw add ptr @sleepers, i64 1 seq_cst
  br label %check
check:
  %latest = load atomic i64, ptr @epoch seq_cst, align 8
  %same = icmp eq i64 %latest, %seen
  br i1 %same, label %sleep, label %rise
sleep:
  call i32 @pthread_cond_wait(ptr @wake, ptr @mutex)
  br label %check
rise:
  atomicrmw sub ptr @sleepers, i64 1 seq_cst
  call i32 @pthread_mutex_unlock(ptr @mutex)
  br label %job
}

; One turn of a spin. Now and then it yields, in case the awaited thread needs this core.
define internal void @relax(i64 %spins) {
  $PAUSE
  %phase = and i64 %spins, 1023
  %due = icmp eq i64 %phase, 1023
  br i1 %due, label %yield, label %done
yield:
  call i32 @sched_yield()
  br label %done
done:
  ret void
}

; Starts threads until there are enough, or the system refuses. Others take a missing one's chunks.
define internal void @start(i64 %workers) {
entry:
  %thread = alloca i64
  br label %check
check:
  %started = load i64, ptr @started
  %worker = add i64 %started, 1
  %needed = icmp ult i64 %worker, %workers
  br i1 %needed, label %create, label %done
create:
  %argument = inttoptr i64 %worker to ptr
  %error = call i32 @pthread_create(ptr %thread, ptr null, ptr @serve, ptr %argument)
  %created = icmp eq i32 %error, 0
  br i1 %created, label %count, label %done
count:
  store i64 %worker, ptr @started
  br label %check
done:
  ret void
}

; Runs tasks 0 to %tasks of a kernel. While another caller has the pool, this one works alone.
define void @texpr.parallel(ptr %kernel, ptr %table, i64 %tasks, i64 %workers) {
entry:
  %useful = call i64 @llvm.smin.i64(i64 %tasks, i64 %workers)
  %several = icmp sgt i64 %useful, 1
  br i1 %several, label %lock, label %alone
lock:
  %swap = cmpxchg ptr @busy, i64 0, i64 1 acquire monotonic
  %locked = extractvalue { i64, i1 } %swap, 1
  br i1 %locked, label %publish, label %alone
alone:
  %first = phi i64 [ 0, %entry ], [ 0, %lock ], [ %last, %alone ]
  %stop = add i64 %first, 64
  %last = call i64 @llvm.smin.i64(i64 %stop, i64 %tasks)
  call void @run_chunk(ptr %kernel, ptr %table, i64 %first, i64 %last, i64 0)
  %unrun = icmp slt i64 %last, %tasks
  br i1 %unrun, label %alone, label %finish
finish:
  ret void
publish: ; 64 chunks for each worker; more if they would be long, as far as a ticket can count
  %most = mul i64 %useful, 64
  %tasks.less = sub i64 %tasks, 1
  %even = udiv i64 %tasks.less, %most
  %short = call i64 @llvm.umin.i64(i64 %even, i64 63)
  %countable = lshr i64 %tasks, 23
  %chunk.less = call i64 @llvm.umax.i64(i64 %short, i64 %countable)
  %chunk = add i64 %chunk.less, 1
  %chunks.less = udiv i64 %tasks.less, %chunk
  %chunks = add i64 %chunks.less, 1
  %job0 = insertvalue { ptr, ptr, i64, i64 } poison, ptr %kernel, 0
  %job1 = insertvalue { ptr, ptr, i64, i64 } %job0, ptr %table, 1
  %job2 = insertvalue { ptr, ptr, i64, i64 } %job1, i64 %tasks, 2
  %job3 = insertvalue { ptr, ptr, i64, i64 } %job2, i64 %chunk, 3
  store { ptr, ptr, i64, i64 } %job3, ptr @job
  store atomic i64 %useful, ptr @workers monotonic, align 8
  ; A worker from the last job may still be subtracting its count of zero.
  atomicrmw add ptr @unfinished, i64 %chunks monotonic
  %limit = shl i64 %useful, 48
  br label %deal
deal:
  %owner = phi i64 [ 0, %publish ], [ %dealt, %deal ]
  %begin = phi i64 [ 0, %publish ], [ %end, %deal ]
  %dealt = add i64 %owner, 1
  %scaled = mul i64 %dealt, %chunks
  %end = udiv i64 %scaled, %useful
  %end.bits = shl i64 %end, 24
  %run = or i64 %end.bits, %begin
  %ticket = or i64 %limit, %run
  %address = getelementptr [16 x i64], ptr @tickets, i64 %owner
  store atomic i64 %ticket, ptr %address release, align 8
  %more = icmp ult i64 %dealt, %useful
  br i1 %more, label %deal, label %announce
announce:
  atomicrmw add ptr @epoch, i64 1 seq_cst
  call void @start(i64 %useful)
  %sleepers = load atomic i64, ptr @sleepers seq_cst, align 8
  %asleep = icmp ne i64 %sleepers, 0
  br i1 %asleep, label %rouse, label %join
rouse:
  call i32 @pthread_mutex_lock(ptr @mutex)
  call i32 @pthread_mutex_unlock(ptr @mutex)
  call i32 @pthread_cond_broadcast(ptr @wake)
  br label %join
join:
  call void @work(i64 0)
  br label %wait
wait:
  %spins = phi i64 [ 0, %join ], [ %spun, %relax ]
  %unfinished = load atomic i64, ptr @unfinished acquire, align 8
  %finished = icmp eq i64 %unfinished, 0
  br i1 %finished, label %unlock, label %relax
relax:
  call void @relax(i64 %spins)
  %spun = add i64 %spins, 1
  br label %wait
unlock:
  store atomic i64 0, ptr @busy release, align 8
  ret void
}

declare i32 @pthread_create(ptr, ptr, ptr, ptr)
declare i32 @pthread_mutex_init(ptr, ptr)
declare i32 @pthread_mutex_lock(ptr)
declare i32 @pthread_mutex_unlock(ptr)
declare i32 @pthread_cond_init(ptr, ptr)
declare i32 @pthread_cond_wait(ptr, ptr)
declare i32 @pthread_cond_broadcast(ptr)
declare i32 @sched_yield()
declare void @llvm.x86.sse2.pause()
declare void @llvm.aarch64.isb(i32)
