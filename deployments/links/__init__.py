"""Links: Unix sockets between the processes of one node, which carry a streamed call for far less than Serve's handles.

Through a handle, a call costs each end several milliseconds of CPU, and each reply about one more. That would bound a
node in the processes that it has only one of: the proxy, and a decoder. Serve still starts, lists and stops replicas.
"""
