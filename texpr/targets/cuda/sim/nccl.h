// Stands in for NCCL. The enumerators have the simulator's values, not the library's.
#pragma once
#include "collectives.h"
#include "cuda_runtime_api.h"

enum ncclResult_t { ncclSuccess, ncclUnhandledCudaError };
enum ncclDataType_t { ncclUint8, ncclInt32, ncclInt64, ncclFloat32, ncclFloat64 };
enum ncclRedOp_t { ncclSum, ncclProd, ncclMin, ncclMax };
typedef sim::Communicator* ncclComm_t;
struct ncclUniqueId {
  char internal[128];
};

inline ncclResult_t ncclGetUniqueId(ncclUniqueId* id) { return *id = {}, ncclSuccess; }
inline ncclResult_t ncclCommInitRank(ncclComm_t* comm, int count, ncclUniqueId, int rank,
                                     sim::Line line = sim::Line(__builtin_LINE())) {
  return *comm = sim::join("ncclCommInitRank", line, rank, count), ncclSuccess;
}
inline ncclResult_t ncclCommDestroy(ncclComm_t comm) { return sim::depart(comm), ncclSuccess; }
inline ncclResult_t ncclCommCount(ncclComm_t comm, int* count) { return *count = comm->ranks, ncclSuccess; }
inline ncclResult_t ncclCommUserRank(ncclComm_t comm, int* rank) { return *rank = comm->rank, ncclSuccess; }

#define SIM_TAIL ncclComm_t comm, cudaStream_t stream, sim::Line line = sim::Line(__builtin_LINE())
#define SIM_EXCHANGE(kind, peer, from, to) \
  return ncclResult_t(sim::exchange(__func__, line, comm, stream, kind, peer, from, to, count, sim::Element(type)))

inline ncclResult_t ncclAllReduce(const void* from, void* to, size_t count, ncclDataType_t type, ncclRedOp_t op,
                                  SIM_TAIL) {
  SIM_EXCHANGE(sim::Kind(op), 0, from, to);
}
inline ncclResult_t ncclAllGather(const void* from, void* to, size_t count, ncclDataType_t type, SIM_TAIL) {
  SIM_EXCHANGE(sim::Kind::kGather, 0, from, to);
}
inline ncclResult_t ncclBroadcast(const void* from, void* to, size_t count, ncclDataType_t type, int root, SIM_TAIL) {
  SIM_EXCHANGE(sim::Kind::kBroadcast, root, from, to);
}
inline ncclResult_t ncclSend(const void* from, size_t count, ncclDataType_t type, int peer, SIM_TAIL) {
  SIM_EXCHANGE(sim::Kind::kSend, peer, from, nullptr);
}
inline ncclResult_t ncclRecv(void* to, size_t count, ncclDataType_t type, int peer, SIM_TAIL) {
  SIM_EXCHANGE(sim::Kind::kRecv, peer, nullptr, to);
}

#undef SIM_TAIL
#undef SIM_EXCHANGE
