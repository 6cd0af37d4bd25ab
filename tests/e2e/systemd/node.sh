# The rest of a guest's init: a node that systemd runs, with no route to the API server yet.
mkdir -p /run /var/log /etc/socklb
echo 0123456789abcdef0123456789abcdef >/etc/machine-id
echo 'root:x:0:0::/:/bin/sh' >/etc/passwd
echo 'root:x:0:' >/etc/group
echo 'ID=guest' >/etc/os-release
echo node-a >/etc/hostname
cp /kubeconfig /etc/socklb/kubeconfig
echo 'SOCKLB_FLAGS="--health-timeout=40s"' >/etc/socklb/environment

ip link set lo up
ip link set eth0 address 02:00:00:00:00:0b up
ip addr add 172.30.0.11/24 dev eth0
ip route add default via 172.30.0.1
ip route add 10.244.2.0/24 via 172.30.0.12
echo 1 >/proc/sys/net/ipv4/ip_forward

# Only the lab's own network reaches these two.
unit() { printf '[Unit]\nDefaultDependencies=no\n[Service]\nEnvironment=PATH=/usr/local/bin:/bin:/applets\nExecStart=%s\n' "$2" >/etc/systemd/system/$1.service; }
unit shell '/bin/busybox nc -ll -p 23 -e /applets/sh'
unit relay '/bin/lab-helper relay 7000'
printf '[Unit]\nWants=sysinit.target shell.service relay.service\n' >/etc/systemd/system/lab.target
unset LD_LIBRARY_PATH
exec /lib/systemd/systemd --unit=lab.target
