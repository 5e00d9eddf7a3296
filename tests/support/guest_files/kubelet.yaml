apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
cgroupDriver: cgroupfs
clusterDNS: [10.77.0.2]
clusterDomain: cluster.local
makeIPTablesUtilChains: false
runtimeRequestTimeout: 10m
# Only the control plane and the guest are on this network.
authentication: {anonymous: {enabled: true}, webhook: {enabled: false}}
authorization: {mode: AlwaysAllow}
