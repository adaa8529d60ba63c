"""A node's RDMA ports, interfaces and limits, and the UCX policy that follows from them."""
