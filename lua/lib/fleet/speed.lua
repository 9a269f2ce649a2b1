-- What is learned of one backend. `learned` has, for each figure, what was observed and what was
-- expected, as sums in which older samples fade.
--include lib/fleet/backend
--export KEPT_PER_IDLE_READING, learn_speed, fade_speed

local KEPT_PER_SAMPLE, MOST_SAMPLES = 0.9, 10
local MIN_SAMPLES = 3
-- Speeds within this factor of the usual one count as that. A decoder's load changes under an answer.
local NOISE = { slowness = 1.3, decode_slowness = 1.6 }
local KEPT_PER_IDLE_READING = 0.9 -- so that a slow engine is tried again

local function figure_of(name, sums)
  local ratio = sums and sums.count >= MIN_SAMPLES and sums.expected > 0 and sums.observed / sums.expected or 1
  if name == 'hit_rate' then
    return math.max(0.05, math.min(1, ratio)) -- never 0, so that a holder still wins a tie
  end
  return (ratio > 1 / NOISE[name] and ratio < NOISE[name]) and 1 or math.max(0.01, ratio)
end

local function change_learned(address, change)
  local name = key('backend', address)
  local learned = cjson.decode(redis.call('HGET', name, 'learned') or '{}')
  change(learned)
  local function field(figure)
    return string.format('%.3f', figure_of(figure, learned[figure]))
  end
  redis.call('HSET', name, 'learned', next(learned) and cjson.encode(learned) or '{}',
    'slowness', field('slowness'), 'decode_slowness', field('decode_slowness'), 'hit_rate', field('hit_rate'))
  forget_stats(address)
end

-- `samples` is figure -> {count, observed, expected}.
local function learn_speed(address, samples)
  change_learned(address, function(learned)
    for figure, new in pairs(samples) do
      local sums, kept = learned[figure] or {}, KEPT_PER_SAMPLE ^ math.min(new.count, MOST_SAMPLES)
      for part, value in pairs(new) do
        sums[part] = (sums[part] or 0) * kept + value
      end
      learned[figure] = sums
    end
  end)
end

-- With `kept` at 0, for an engine that may be another one now.
local function fade_speed(address, kept)
  change_learned(address, function(learned)
    for figure, sums in pairs(learned) do
      sums.observed = sums.expected + (sums.observed - sums.expected) * kept
      learned[figure] = kept > 0 and sums or nil
    end
  end)
end
