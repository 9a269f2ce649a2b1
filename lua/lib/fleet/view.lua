-- What a replica needs to bring its view up to date.
local budget, gate, stats = require('budget'), require('fleet/gate'), require('fleet/stats')

local view = {}

function view.applied_version(tx)
  return tonumber(redis.call('HGET', tx:key('config'), 'version')) or 0
end

-- {the records of the first of these addresses, each with its `load`; the other addresses}
function view.records(tx, addresses)
  local records, others = {}, {}
  for i, address in ipairs(addresses) do
    local role = i <= budget.RECORDS and redis.call('HGET', tx:key('backend', address), 'role')
    if role then
      stats.write(tx, address)
      local record = redis.call('HGETALL', tx:key('backend', address))
      record[#record + 1], record[#record + 2] = 'load', tonumber(redis.call('ZSCORE', tx:key('load', role), address)) or 0
      records[#records + 1] = record
    elseif i > budget.RECORDS then
      others[#others + 1] = address
    end
  end
  return { records, others }
end

-- Returns {version, forgotten_at, complete, records, replicas, gate, rules, applied}. The records are
-- those that changed after `version`, or all (complete = 1) if any was deleted since.
function view.since(tx, version, known_applied)
  local is_complete = version == 0 or tx:number('forgotten_at') > version
  local changed = redis.call('ZRANGEBYSCORE', tx:key('backends'), is_complete and '-inf' or '(' .. version, '+inf')
  return {
    tx:number('version'), tx:number('forgotten_at'), is_complete and 1 or 0, view.records(tx, changed),
    redis.call('SMEMBERS', tx:key('replicas')), { gate.state(tx), tx.meta.gate_mode or 'wait', tx:number('gate_stamp') },
    tx.meta.rules or false, view.applied_version(tx) > known_applied and redis.call('HGETALL', tx:key('config')),
  }
end

return view
