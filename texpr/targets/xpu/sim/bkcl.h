// Stands in for BKCL. The enumerators have the simulator's values, not the library's.
#pragma once
#include "collectives.h"
#include "xpu/runtime.h"

enum BKCLResult_t { BKCL_SUCCESS, BKCL_RUNTIME_ERROR };
enum BKCLDataType { BKCL_UINT8, BKCL_INT32, BKCL_INT64, BKCL_FLOAT };
enum BKCLOp { BKCL_ADD, BKCL_PRODUCT, BKCL_MIN, BKCL_MAX };
typedef sim::Communicator* BKCLContext_t;
struct BKCLUniqueId {
  char internal[128];
};

inline BKCLResult_t bkcl_get_unique_id(BKCLUniqueId* id) { return *id = {}, BKCL_SUCCESS; }
inline BKCLResult_t bkcl_init_rank(BKCLContext_t* comm, int rank, int count, const BKCLUniqueId*,
                                   sim::Line line = sim::Line(__builtin_LINE())) {
  return *comm = sim::join("bkcl_init_rank", line, rank, count), BKCL_SUCCESS;
}
inline BKCLResult_t bkcl_destroy_context(BKCLContext_t comm) { return sim::depart(comm), BKCL_SUCCESS; }
inline BKCLResult_t bkcl_comm_count(BKCLContext_t comm, int* count) { return *count = comm->ranks, BKCL_SUCCESS; }
inline BKCLResult_t bkcl_comm_user_rank(BKCLContext_t comm, int* rank) { return *rank = comm->rank, BKCL_SUCCESS; }

#define SIM_TAIL XPUStream stream, sim::Line line = sim::Line(__builtin_LINE())
#define SIM_EXCHANGE(kind, peer, from, to) \
  return BKCLResult_t(sim::exchange(__func__, line, comm, stream, kind, peer, from, to, count, sim::Element(type)))

inline BKCLResult_t bkcl_all_reduce(BKCLContext_t comm, const void* from, void* to, size_t count, BKCLDataType type,
                                    BKCLOp op, SIM_TAIL) {
  SIM_EXCHANGE(sim::Kind(op), 0, from, to);
}
inline BKCLResult_t bkcl_all_gather(BKCLContext_t comm, const void* from, size_t count, void* to, BKCLDataType type,
                                    SIM_TAIL) {
  SIM_EXCHANGE(sim::Kind::kGather, 0, from, to);
}
inline BKCLResult_t bkcl_broadcast(BKCLContext_t comm, const void* from, void* to, size_t count, BKCLDataType type,
                                   int root, SIM_TAIL) {
  SIM_EXCHANGE(sim::Kind::kBroadcast, root, from, to);
}
inline BKCLResult_t bkcl_send(BKCLContext_t comm, const void* from, size_t count, int peer, BKCLDataType type,
                              SIM_TAIL) {
  SIM_EXCHANGE(sim::Kind::kSend, peer, from, nullptr);
}
inline BKCLResult_t bkcl_recv(BKCLContext_t comm, void* to, size_t count, int peer, BKCLDataType type, SIM_TAIL) {
  SIM_EXCHANGE(sim::Kind::kRecv, peer, nullptr, to);
}

#undef SIM_TAIL
#undef SIM_EXCHANGE
