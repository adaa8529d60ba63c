{
 "distributed": {
  "comm": {
   "timeouts": {
    "connect": "30s",
    "tcp": "60s"
   },
   "socket-backlog": 2048,
   "require-encryption": true,
   "tls": {
    "ca-file": "/home/user/.home/runs/running/tls.pem",
    "client": {
     "cert": "/home/user/.home/runs/running/tls.pem"
    },
    "scheduler": {
     "cert": "/home/user/.home/runs/running/tls.pem"
    },
    "worker": {
     "cert": "/home/user/.home/runs/running/tls.pem"
    }
   }
  },
  "client": {
   "scheduler-info-interval": "2s"
  },
  "worker": {
   "profile": {
    "enabled": false
   },
   "use-file-locking": false
  },
  "admin": {
   "system-monitor": {
    "gil": {
     "enabled": false
    }
   }
  },
  "diagnostics": {
   "nvml": false
  }
 },
 "ibstack": {
  "require-rdma": false
 }
}
