-- Deregisters the caller. Its backends are left to the next heartbeat of any replica, so a
-- fleet that is stopped and started again keeps its drains and removals.
return require('transaction').run(function(tx)
  tx.time_left = math.huge -- it cannot come back
  require('fleet/replicas').deregister(tx, tx.replica)
  redis.call('HDEL', tx:key('usage-reports'), tx.replica)
  tx.time_left = require('budget').SCRIPT
  require('queue/admission').run(tx)
end)
