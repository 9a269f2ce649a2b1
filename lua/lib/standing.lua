-- The part of a backend's record that every request needs, read at most once in a script.
--include call

local standings = {}

local function standing_of(address)
  if not standings[address] then
    local found = redis.call('HMGET', key('backend', address),
      'incarnation', 'url', 'role', 'state', 'models', 'group', 'weight', 'inflight', 'holding',
      'peak', 'excess', 'usual_load', 'cache', 'written', 'capacity')
    standings[address] = {
      address = address, incarnation = found[1], url = found[2], role = found[3], state = found[4],
      models = found[5], group = found[6], weight = found[7], inflight = found[8],
      holding = found[9] or 0, peak = found[10] or 0, excess = found[11] or 0,
      usual_load = found[12] or 0, cache = found[13] or '0', written = found[14] or 0,
      capacity = found[15] or 0,
    }
  end
  return standings[address]
end
