-- What a replica needs to bring its view up to date.
--include lib/clock

local function applied_version()
  return tonumber(redis.call('HGET', key('config'), 'version')) or 0
end

-- Returns {version, forgotten_at, complete, records, replicas, gate, rules, ordered, applied}. The
-- records are those that changed after `version`, or all (complete = 1) if any was deleted since.
local function view_since(version, known_applied)
  local complete = version == 0 or meta('forgotten_at') > version
  local records = {}
  local after = complete and '-inf' or '(' .. version
  for i, address in ipairs(redis.call('ZRANGEBYSCORE', key('backends'), after, '+inf')) do
    records[i] = redis.call('HGETALL', key('backend', address))
  end
  local replicas = redis.call('SMEMBERS', key('replicas'))
  local gate_fields = redis.call('HMGET', key('meta'), 'gate', 'gate_mode', 'gate_stamp')
  return {
    meta('version'), meta('forgotten_at'), complete and 1 or 0, records, replicas, gate_fields,
    redis.call('HGET', key('meta'), 'rules'), is_ordered,
    applied_version() > known_applied and redis.call('HGETALL', key('config')),
  }
end
