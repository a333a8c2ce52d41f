format: 1
name: dgx-h100
device: h100-sxm
nodes: 4
devices_per_node: 8
host_memory_gib: 2048.0
intra_node: nvswitch
nics_per_node: 8
nic_gbps: 400.0
fabric: infiniband
calibration:
  compute_scale: 1.193
  host_scale: 1.183
  intra_node_scale: 1.037
  network_scale: 2.242
  network_latency_scale: 1.218
