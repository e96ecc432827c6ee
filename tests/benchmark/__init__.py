"""The benchmark: `python -m tests.benchmark --help`. It needs Linux.

summary, features, overload            the sections with the conclusions; each yields tables
cpu, delay, growth, memory, capacity   those with the details
rig         starts the provider and the gateways
plain       the forwarding loop that sseproxy is held against
script      what a request tells the provider to do
provider    does it, in one thread
job         one request, and the check of its answer
load        sends jobs over many connections, in one thread
call        what came back, and when
processes   CPU time, memory and connections of a process tree
report      Markdown tables
chart       the SVG chart
"""
