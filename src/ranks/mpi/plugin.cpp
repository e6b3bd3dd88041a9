// The only file that knows MPI. It is a module of its own, so that Temper starts where MPI is not installed.

// MPI's C++ bindings would need a library of their own.
#define OMPI_SKIP_MPICXX
#define MPICH_SKIP_MPICXX
#include <mpi.h>

#include <array>

#include "ranks/transport.h"

namespace temper {
namespace {

class MpiTransport final : public Transport {
 public:
  Problem join(Place& place) override {
    int provided = 0;
    if (const int status = MPI_Init_thread(nullptr, nullptr, MPI_THREAD_SERIALIZED, &provided))
      return text_of(status);
    place.any_thread = provided >= MPI_THREAD_SERIALIZED;
    MPI_Comm_rank(MPI_COMM_WORLD, &place.rank);
    MPI_Comm_size(MPI_COMM_WORLD, &place.size);
    MPI_Comm machine = MPI_COMM_NULL;
    MPI_Comm_split_type(MPI_COMM_WORLD, MPI_COMM_TYPE_SHARED, place.rank, MPI_INFO_NULL, &machine);
    MPI_Allreduce(&place.rank, &place.machine, 1, MPI_INT, MPI_MIN, machine);
    MPI_Comm_free(&machine);
    // Until here an error ends the job. Later there may be a run to save first.
    return text_of(MPI_Comm_set_errhandler(MPI_COMM_WORLD, MPI_ERRORS_RETURN));
  }

  Problem leave() override { return text_of(MPI_Finalize()); }

  Problem start_gather(const void* own, void* all, int bytes_each) override {
    return text_of(
        MPI_Iallgather(own, bytes_each, MPI_BYTE, all, bytes_each, MPI_BYTE, MPI_COMM_WORLD, &request_));
  }

  Problem start_broadcast(void* data, int bytes, int root) override {
    return text_of(MPI_Ibcast(data, bytes, MPI_BYTE, root, MPI_COMM_WORLD, &request_));
  }

  // In place, Open MPI would send all values up and down a tree instead of a part to each rank.
  Problem start_sum(const float* own, float* sums, int count) override {
    return text_of(MPI_Iallreduce(own, sums, count, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD, &request_));
  }

  Problem poll(bool& finished) override {
    int flag = 0;
    const int status = MPI_Test(&request_, &flag, MPI_STATUS_IGNORE);
    finished = flag != 0;
    return text_of(status);
  }

 private:
  Problem text_of(int status) {
    if (status == MPI_SUCCESS) return nullptr;
    int length = 0;
    MPI_Error_string(status, text_.data(), &length);
    return text_.data();
  }

  MPI_Request request_ = MPI_REQUEST_NULL;
  std::array<char, MPI_MAX_ERROR_STRING> text_{};
};

}  // namespace
}  // namespace temper

temper::Transport* temper_new_transport_2() { return new temper::MpiTransport; }
