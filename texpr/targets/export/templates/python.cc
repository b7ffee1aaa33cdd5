
// What Python needs beside the interface, under names that no program's can equal.
extern "C" {
int texprCreateQueue(platform::Queue* queue) { return platform::create_queue(queue); }
int texprDestroyQueue(platform::Queue queue) { return platform::destroy_queue(queue); }
int texprAllocate(void** pointer, size_t bytes) { return platform::allocate(pointer, bytes); }
int texprRelease(void* pointer) { return platform::release(pointer); }
int texprUpload(void* to, const void* from, size_t bytes) { return platform::upload(to, from, bytes); }
int texprDownload(void* to, const void* from, size_t bytes) { return platform::download(to, from, bytes); }
int texprLastFault() { return last_fault; }
}
