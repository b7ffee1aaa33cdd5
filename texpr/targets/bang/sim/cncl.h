// Stands in for CNCL. The enumerators have the simulator's values, not the library's.
#pragma once
#include "cnrt.h"
#include "collectives.h"

enum cnclResult_t { CNCL_RET_SUCCESS, CNCL_RET_ERR_INTERNAL };
enum cnclDataType_t { cnclUint8, cnclInt32, cnclInt64, cnclFloat32 };
enum cnclReduceOp_t { cnclSum, cnclProd, cnclMin, cnclMax };
typedef sim::Communicator* cnclComm_t;
struct cnclCliqueId {
  char data[128];
  uint64_t hash;
};

inline cnclResult_t cnclGetCliqueId(cnclCliqueId* id) { return *id = {}, CNCL_RET_SUCCESS; }
inline cnclResult_t cnclInitComms(cnclComm_t* comms, int local, const int* devices, const int* ranks, int count,
                                  cnclCliqueId*, sim::Line line = sim::Line(__builtin_LINE())) {
  if (local != 1 || *devices) return CNCL_RET_ERR_INTERNAL;  // There is one device.
  return *comms = sim::join("cnclInitComms", line, *ranks, count), CNCL_RET_SUCCESS;
}
inline cnclResult_t cnclFreeComm(cnclComm_t comm) { return sim::depart(comm), CNCL_RET_SUCCESS; }
inline cnclResult_t cnclGetCommCount(int* count, cnclComm_t comm) { return *count = comm->ranks, CNCL_RET_SUCCESS; }
inline cnclResult_t cnclGetCommRank(int* rank, cnclComm_t comm) { return *rank = comm->rank, CNCL_RET_SUCCESS; }

#define SIM_TAIL cnclComm_t comm, cnrtQueue_t queue, sim::Line line = sim::Line(__builtin_LINE())
#define SIM_EXCHANGE(kind, peer, from, to) \
  return cnclResult_t(sim::exchange(__func__, line, comm, queue, kind, peer, from, to, count, sim::Element(type)))

inline cnclResult_t cnclAllReduce(const void* from, void* to, size_t count, cnclDataType_t type, cnclReduceOp_t op,
                                  SIM_TAIL) {
  SIM_EXCHANGE(sim::Kind(op), 0, from, to);
}
inline cnclResult_t cnclAllGather(const void* from, void* to, size_t count, cnclDataType_t type, SIM_TAIL) {
  SIM_EXCHANGE(sim::Kind::kGather, 0, from, to);
}
inline cnclResult_t cnclBroadcast(const void* from, void* to, size_t count, cnclDataType_t type, int root, SIM_TAIL) {
  SIM_EXCHANGE(sim::Kind::kBroadcast, root, from, to);
}
inline cnclResult_t cnclSend(void* from, size_t count, cnclDataType_t type, int peer, SIM_TAIL) {
  SIM_EXCHANGE(sim::Kind::kSend, peer, from, nullptr);
}
inline cnclResult_t cnclRecv(void* to, size_t count, cnclDataType_t type, int peer, SIM_TAIL) {
  SIM_EXCHANGE(sim::Kind::kRecv, peer, nullptr, to);
}

#undef SIM_TAIL
#undef SIM_EXCHANGE
